PYTHON ?= python3
BIN := .venv/bin
# Arguments for `baton up` or for pytest, as in: make run ARGS="--workers 2"
ARGS ?=

.PHONY: run test clients lint setup

run: .venv/installed-all
	@exec $(BIN)/baton up $(ARGS)

# The tests start hundreds of processes, and without bytecode each would compile Baton again.
# If its process were restarted, a test that crashes would run again and again.
test: export PYTHONDONTWRITEBYTECODE :=
test: .venv/installed-dev
	$(BIN)/pytest --numprocesses 4 --dist loadfile --no-loadscope-reorder --max-worker-restart 0 $(ARGS)

clients: .venv/installed-dev $(foreach name,clients fastchat retrieval ollama agents,.venv/$(name)/installed)
	$(BIN)/pytest -m clients tests/clients $(ARGS)

lint: .venv/installed-dev
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports

setup: .venv/installed-dev

.venv/installed-%: pyproject.toml constraints.txt | $(BIN)/pip
	@echo "Installing Baton into .venv. The first time takes a few minutes, most of it for torch."
	$(BIN)/pip install --constraint constraints.txt --editable '.[$*]'
	@touch $@

$(BIN)/pip:
	@$(PYTHON) -c 'import sys; sys.exit(sys.version_info < (3, 11) and "Baton needs Python 3.11 or newer: make PYTHON=python3.11")'
	$(PYTHON) -m venv .venv

# Other people's programs, each apart from Baton's own packages.
.venv/%/installed: tests/clients/requirements-%.txt
	$(PYTHON) -m venv $(@D)
	$(@D)/bin/pip install --no-compile --requirement $<
	@touch $@

.venv/agents/installed: tests/clients/package.json
	mkdir -p $(@D)
	cp $< $(@D)
	npm install --prefix $(@D) --no-audit --no-fund
	@touch $@

import json
import os
import re
import signal
import socket
import subprocess
import sys
from functools import partial
from pathlib import Path

import psutil
import pytest

from bench.harness.checkpoints import write_tiny
from bench.harness.processes import BATON, clean_environment, wait_until
from bench.harness.workers import Quirks
from cli.arguments import read, warn_of_misspelt_variables
from cli.commands import COMMANDS
from cli.main import main
from cli.models import find_models
from cli.supervisor import MAX_QUICK_DEATHS, Child, Supervisor
from shared.errors import FatalError
from shared.settings import WorkerSettings
from tests.client import Stream, http, outcome, post, story


def baton(*arguments, cwd, text=""):
    command = [*BATON, *arguments]
    return subprocess.run(command, input=text, capture_output=True, text=True, cwd=cwd, env=clean_environment())


class Up:
    def __init__(self, stack, *models, **settings):
        settings = {"port": 0, "redis_port": 0, "data_dir": stack.folder / "data", "dtype": "float32"} | settings
        self.process = stack.baton("up", *map(str, models), forked=False, **settings)
        self.url = self.process.wait_for_log(r"ready at (\S+)/v1")[1]
        self.redis_url = self.process.wait_for_log(r"--redis-url (\S+)")[1]

    @property
    def children(self):
        return psutil.Process(self.process.pid).children(recursive=True)


def all_ended(processes):
    return not any(process.is_running() and process.status() != psutil.STATUS_ZOMBIE for process in processes)


def test_up_serves_from_any_folder_restarts_each_child_and_leaves_nothing_after_ctrl_c(stack, tiny):
    for shadow in ("api.py", "cli.py", "shared.py", "worker.py"):
        (stack.folder / shadow).write_text("raise SystemExit('shadowed')")
    up = Up(stack, tiny, write_tiny(stack.folder / "second", seed=1), worker_ttl=2)
    curl, redis_cli = (re.search(rf"^  (.*{word} .*)$", up.process.log, re.MULTILINE)[1] for word in ("curl", "-cli"))
    assert json.loads(subprocess.check_output(curl, shell=True))["choices"][0]["message"]["role"] == "assistant"
    assert b"pending" in subprocess.check_output(redis_cli, shell=True)
    assert "float32 on" in up.process.log
    expected = outcome(post(up, story()).json())
    assert outcome(post(up, story(model="second")).json()) != expected

    fleet = json.loads(baton("status", "--json", "--check", "--redis-url", up.redis_url, cwd=stack.folder).stdout)
    assert fleet.keys() == http.get(f"{up.url}/v1/fleet").json().keys()
    assert [(model["id"], model["workers"][0]["served"]) for model in fleet["models"]] == [("second", 1), ("tiny", 2)]
    [gateway] = [child for child in up.children if child.cmdline()[-1] == "api"]
    assert gateway.memory_info().rss < 150 * 2**20

    up.process.wait_for_log("Running batches")
    for child in up.children:
        if "second" not in child.cmdline()[-1]:
            child.kill()
    wait_until(lambda: up.process.log.count("Listening") == 2)
    assert up.process.log.count("ended with signal SIGKILL; restarting") == 4
    wait_until(lambda: http.get(f"{up.url}/v1/models").status_code == 200)
    assert Stream(up, story()).outcome == expected

    second = baton("up", str(tiny), "--port=0", f"--data-dir={stack.folder / 'data'}", cwd=stack.folder)
    assert "Another `baton up` is using" in second.stderr

    children = up.children
    up.process.signal(signal.SIGINT)
    assert up.process.wait(10) == 0
    assert len(children) == 5
    assert all_ended(children)
    assert "Traceback" not in up.process.log


def test_up_starts_whatever_locale_is_named_and_even_its_sigkill_leaves_no_child(stack, tiny, monkeypatch):
    monkeypatch.setenv("LC_ALL", "xx_XX.UTF-8")
    process = stack.baton("up", str(tiny), forked=False, port=0, redis_port=0, data_dir=stack.folder)
    process.wait_for_log("(?s)Listening.*Loading|Loading.*Listening")
    children = psutil.Process(process.pid).children()
    process.signal(signal.SIGKILL)
    assert len(children) == 3
    wait_until(lambda: all_ended(children))


def test_up_ends_with_the_cause_when_its_model_cannot_load(stack):
    process = stack.baton("up", "./missing", forked=False, port=0, redis_port=0, data_dir=stack.folder)
    assert process.wait() == 1
    assert f"There is no folder {stack.folder}/missing." in process.log
    assert "The worker for missing cannot start (exit code 78)" in process.log


@pytest.mark.parametrize(("script", "cause"), [("exit 3", "exit code 3"), ("kill -SEGV $$", "signal SIGSEGV")])
def test_a_crash_loop_is_backed_off_and_then_given_up_by_name(monkeypatch, caplog, script, cause):
    monkeypatch.setattr(signal, "signal", lambda *_: None)
    monkeypatch.setattr("cli.supervisor._FIRST_PAUSE", 0.01)
    supervisor = Supervisor()
    supervisor.start(Child("child", ["sh", "-c", script]))
    with pytest.raises(FatalError, match=f"died {MAX_QUICK_DEATHS} times in a row, last with {cause}"):
        wait_until(supervisor.tend)
    assert re.findall(r"in (\S+) s", caplog.text) == ["0.01", "0.02", "0.04", "0.08"]


def test_deaths_that_jobs_are_to_blame_for_are_no_crash_loop(monkeypatch, caplog):
    monkeypatch.setattr(signal, "signal", lambda *_: None)
    monkeypatch.setattr("cli.supervisor._FIRST_PAUSE", 0.001)
    supervisor = Supervisor()
    supervisor.start(Child("child", ["false"], newest_dead_letter=lambda: len(caplog.records) // 3))
    wait_until(lambda: supervisor.tend() or len(caplog.records) > 2 * MAX_QUICK_DEATHS)
    assert set(re.findall(r"in (\S+) s", caplog.text)) == {"0.001", "0.002", "0.004"}


def truncate(file):
    file.write_bytes(file.read_bytes()[:5000])


@pytest.mark.parametrize(
    ("damage", "cause"),
    [
        (lambda folder: truncate(folder / "model.safetensors"), "is cut short or damaged"),
        (lambda folder: (folder / "model.safetensors").unlink(), "has no weights"),
        (lambda folder: (folder / "config.json").write_text("{"), "config"),
        (lambda folder: [file.unlink() for file in folder.glob("token*")], "token"),
    ],
    ids=["truncated", "no weights", "broken config", "no tokeniser"],
)
def test_a_model_that_cannot_load_ends_its_worker_with_one_sentence_that_status_and_clients_see(stack, damage, cause):
    stack.redis()
    damage(folder := write_tiny(stack.folder / "tiny"))
    worker = stack.baton("worker", str(folder), redis_url=stack.redis_url)
    assert worker.wait() != 0
    *progress, last = worker.log.splitlines()
    sentence = last.removeprefix("baton worker: ")
    assert all("Loading tiny" in line for line in progress)
    assert cause in sentence
    status = stack.baton("status", redis_url=stack.redis_url)
    assert status.wait() == 0
    assert re.search(f"failed .*{re.escape(sentence)}", status.log)
    refused = post(stack.gateway(), story())
    assert (refused.status_code, sentence in refused.json()["error"]["message"]) == (503, True)


def test_status_says_what_a_worker_fell_back_from_and_why(stack, tiny, tmp_path):
    stack.redis()
    stack.worker(tiny)
    slow = stack.worker(write_tiny(tmp_path / "odd", hidden_size=40, head_dim=10), name="odd")
    status = baton("status", "--redis-url", stack.redis_url, cwd=tmp_path).stdout
    assert f"{stack.status_of(slow, 'odd').id}: Fell back from the packed path: its heads' size" in status
    assert status.count("Fell back") == 1


def test_a_worker_holds_one_copy_of_the_weights(stack, tiny, smol):
    stack.redis()
    empty, loaded = (stack.worker(folder, dtype="bfloat16") for folder in (tiny, smol))
    assert 1 < (loaded.resident_bytes - empty.resident_bytes) / (smol / "model.safetensors").stat().st_size < 1.4


def test_chat_keeps_the_conversation_and_clears_it(stack, smol):
    stack.redis()
    stack.worker(smol, dtype="bfloat16", max_model_len=96)
    gateway = stack.gateway()
    long = "Say yes. " * 13
    forgotten = baton("chat", "--url", gateway.url, cwd=stack.folder, text=f"{long}\n/clear\n{long}\n")
    assert (forgotten.returncode, bool(forgotten.stdout.strip())) == (0, True)
    remembered = baton("chat", "--url", f"127.0.0.1:{gateway.port}", cwd=stack.folder, text=f"{long}\n{long}\n")
    assert (remembered.returncode, "maximum context length is 96" in remembered.stderr) == (1, True)


def test_chat_needs_no_name_for_the_only_model_even_if_that_has_an_alias(stack, tiny):
    stack.redis()
    stack.worker(tiny, Quirks(is_parrot=True), aliases="alias")
    chat = partial(baton, "chat", "--url", stack.gateway().url, cwd=stack.folder, text="«Hello»\n")
    assert chat().stdout.strip() == "Hello"
    stack.worker(tiny, name="other")
    assert chat().stderr.strip() == "baton chat: Name a model that is served: alias, other, tiny."


def test_mistakes_get_a_sentence_and_no_traceback(stack):
    stack.redis()
    with socket.create_server(("127.0.0.1", 0)) as taken, socket.socket() as closed:
        closed.bind(("127.0.0.1", 0))
        port, nowhere = taken.getsockname()[1], f"127.0.0.1:{closed.getsockname()[1]}"
        for arguments, cause in [
            (["up", f"--port={port}"], f"Cannot listen on 127.0.0.1 port {port}: Address already in use"),
            (["api", "--port=http"], "--port is 'http', but input should be a valid integer"),
            (["worker", "m", "--dtype=int3"], "--dtype is 'int3', but input should be 'auto'"),
            (["worker", "my model"], "cannot be a model's name"),
            (["status", f"--redis-url=redis://{nowhere}"], f"Redis at {nowhere} is unavailable"),
            (["status", "--check", f"--redis-url={stack.redis_url}"], "This host has no ready worker"),
            (["drain", "nobody", f"--redis-url={stack.redis_url}"], "There is no worker 'nobody'"),
            (["chat", f"--url=http://{nowhere}"], "Cannot talk to a gateway"),
        ]:
            process = stack.baton(*arguments)
            assert process.wait() == 1
            assert cause in process.log.splitlines()[-1]
            assert "Traceback" not in process.log


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16", "cp1252"])
def test_a_flag_beats_the_environment_which_beats_a_dotenv_however_it_was_saved(tmp_path, monkeypatch, encoding):
    lines = ["BATON_THREADS=1", "# café", "export BATON_MAX_BATCH = 2 ", 'BATON_NAME="n"', "BATON_DTYPE=", "OTHER=x"]
    (tmp_path / ".env").write_bytes("\r\n".join([*lines, "BATON_WORKER_TTL=3"]).encode(encoding))
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("BATON_WORKER_TTL", "4")
    monkeypatch.setenv("BATON_COMPILE", "true")
    settings, _ = read("worker", ["m", "--no-compile"])
    expected = {"threads": 1, "max_batch": 2, "name": "n", "worker_ttl": 4, "compile": False}
    assert settings.model_dump(exclude_unset=True) == expected


def test_the_command_and_the_gateway_start_without_torch():
    code = "import sys, cli.main, cli.commands.api, cli.commands.status; sys.exit('torch' in sys.modules)"
    assert subprocess.run([sys.executable, "-c", code]).returncode == 0


def run_without(packages, code):
    blocked = f"import sys; sys.modules.update(dict.fromkeys({packages!r}))"
    return subprocess.run([sys.executable, "-c", f"{blocked}; {code}"], capture_output=True, text=True)


@pytest.mark.parametrize(("command", "extra"), [("worker", "worker"), ("up", "all")])
def test_a_gateway_only_install_names_the_extra_that_a_command_needs(command, extra):
    code = f"sys.argv[1:] = ['{command}', 'm']; import cli.__main__"
    result = run_without(["torch", "transformers", "tokenizers", "numpy", "psutil", "filelock"], code)
    line = f"{sys.executable} -m pip install 'baton-llm[{extra}]'"
    assert result.stderr == f"baton {command}: This needs torch; install it with: {line}\n"


def test_the_gpu_tests_and_benchmark_need_none_of_the_servers_packages():
    packages = ["msgspec", "pydantic_settings", "platformdirs", "psutil", "redis", "fastapi", "uvloop", "hypothesis"]
    packages += ["pydantic", "accelerate"]
    tests = [
        f"tests.worker.engine.cuda.{file.stem}"
        for file in Path(__file__).parents[1].glob("worker/engine/cuda/test_*.py")
    ]
    assert len(tests) > 4
    assert run_without(packages, f"import bench.engine, bench.gpu.__main__, {', '.join(tests)}").stderr == ""


@pytest.mark.parametrize(
    ("line", "advice"),
    [
        ("serve", "Did you mean up?"),
        ("stauts", "Did you mean status?"),
        ("--port 1 up", "A command comes before its flags"),
        ("up --prot 1", "Did you mean --port?"),
        ("worker m --max_batch=1", "Did you mean --max-batch?"),
        ("keys add ada --rmp 1", "Did you mean --rpm?"),
        ("worker", "required: MODEL"),
    ],
)
def test_a_slip_gets_one_line_with_what_was_meant(monkeypatch, capsys, line, advice):
    monkeypatch.setattr(sys, "argv", ["baton", *line.split()])
    monkeypatch.setattr("gc.disable", lambda: None)
    with pytest.raises(SystemExit, match="2"):
        main()
    [said] = capsys.readouterr().err.splitlines()
    assert advice in said


def test_a_misspelt_variable_draws_a_warning_and_another_programs_does_not(tmp_path, monkeypatch, caplog):
    (tmp_path / ".env").write_text("BATON_MAX_BACH=1\nBATON_MODEL=m\nBATON_MAX_BATCH=1\nBATON_ROUGE=1")
    monkeypatch.chdir(tmp_path)
    warn_of_misspelt_variables()
    assert caplog.messages == ["BATON_MAX_BACH is not a setting, and has no effect. Did you mean BATON_MAX_BATCH?"]


def test_help_needs_no_package_at_all():
    result = run_without(["pydantic", "redis", "argparse"], "import cli.__main__")
    assert (result.stderr, re.findall(r"^  (\S+)", result.stdout, re.MULTILINE)) == ("", list(COMMANDS))


def test_output_that_nobody_reads_ends_a_command_quietly():
    reading, writing = os.pipe()
    os.close(reading)
    with os.fdopen(writing) as closed:
        assert subprocess.run([*BATON, "--help"], stdout=closed, stderr=subprocess.PIPE).stderr == b""


@pytest.mark.parametrize(
    ("pasted", "meant"),
    [
        ("https://huggingface.co/org/model", "org/model"),
        ("https://huggingface.co/org/model/tree/main/", "org/model"),
        ("hf.co/org/model:Q8_0", "org/model:Q8_0"),
        ("https://huggingface.co/org/model/resolve/main/m.gguf?download=true", "org/model/m.gguf"),
    ],
)
def test_a_models_address_on_the_hub_stands_for_its_id(pasted, meant):
    [model] = find_models([pasted], WorkerSettings())
    assert (model.name, model.given) == (meant, meant)

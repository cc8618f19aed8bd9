"""Finds the examples in a page of the manual, and runs them. docs/contributing.md gives the rules for writing one."""

import io
import re
import shlex
import subprocess
import sys
from contextlib import chdir, redirect_stdout
from dataclasses import dataclass
from pathlib import Path

from bench.harness.processes import clean_environment

ROOT = Path(__file__).parents[2]
PAGES = [ROOT / "README.md", *sorted(ROOT.glob("docs/*.md"))]
ADDRESS = "127.0.0.1:8000"

_BLOCK = re.compile(r"^(?: *<!-- ([^\n]*) -->\n)? *```([^\n]*)\n(.*?)^ *```$", re.DOTALL | re.MULTILINE)


@dataclass
class Block:
    place: str
    note: str
    language: str
    text: str
    reply: "Block | None" = None

    @property
    def is_example(self):
        return self.language in ("sh", "python")

    @property
    def is_run(self):
        return self.is_example and not re.fullmatch(r"(not run|run by): \S.*", self.note)


def blocks_of(page):
    """A block of JSON or text straight after an example is its reply, and is not listed by itself."""
    text, blocks, end = page.read_text(), [], 0
    for found in _BLOCK.finditer(text):
        line = text.count("\n", 0, found.start()) + 1
        block = Block(f"{page.name}:{line}", found[1] or "", found[2], found[3])
        follows = blocks and blocks[-1].is_example and not blocks[-1].reply and not text[end : found.start()].strip()
        if follows and block.language in ("json", "text"):
            blocks[-1].reply = block
        else:
            blocks.append(block)
        end = found.end()
    return blocks


def baton_lines(script):
    """The arguments of each `baton` command in a script, and of the `baton up` behind `make run`."""
    for line in script.replace("\\\n", " ").splitlines():
        for rest in re.findall(r"(?:^(?:\w+=\S+ +)*|\$\(|[|{] |-- )(?:\.venv/bin/)?baton ([^|)>]*)", line):
            yield shlex.split(rest, comments=True)
        for given in re.findall(r"^make run ARGS=(.*)", line):
            yield ["up", *shlex.split(shlex.split(given, comments=True)[0])]


class Terminal:
    """One reader of one page. Files, and the variables of shell and Python, last from one example to the next."""

    def __init__(self, folder, gateway_url, redis_url):
        self.folder, self._url, self._names = folder, gateway_url, {}
        programs = Path(sys.executable).parent
        (folder / ".venv").symlink_to(programs.parent)
        self.variables = clean_environment() | {"BATON_URL": gateway_url, "BATON_REDIS_URL": redis_url}
        self.variables["PATH"] = f"{programs}:{self.variables['PATH']}"

    def run(self, block):
        """Gives what it printed."""
        hosts = set(re.findall(r"(?:https?|redis)://([^/\s\"']+)", block.text))
        assert hosts <= {ADDRESS}, f"{block.place} is run, so it may call only {ADDRESS}"
        code = block.text.replace(f"http://{ADDRESS}", self._url)
        return self._python(code, block.place) if block.language == "python" else self._shell(code, block.place)

    def close(self):
        if client := self._names.get("client"):
            client.close()

    def _python(self, code, place):
        with chdir(self.folder), redirect_stdout(io.StringIO()) as printed:
            exec(compile(code, place, "exec"), self._names)
        return printed.getvalue()

    def _shell(self, code, place):
        saved = self.folder / ".variables"
        script = f'set -ae; curl() {{ command curl --no-progress-meter "$@"; }}\n{code}\nenv -0 > {saved}'
        ended = subprocess.run(
            ["bash", "-c", script],
            cwd=self.folder,
            env=self.variables,
            stdin=subprocess.DEVNULL,
            stdout=subprocess.PIPE,
            stderr=subprocess.STDOUT,
            text=True,
            timeout=240,
        )
        assert ended.returncode == 0, f"{place} failed:\n{ended.stdout}"
        self.variables = dict(entry.split("=", 1) for entry in saved.read_text().split("\0") if entry)
        return ended.stdout

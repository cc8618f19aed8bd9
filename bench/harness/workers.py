"""Real workers around an engine that is slowed down and can be told to misbehave, or that stands in for one."""

import dataclasses
import os
import re
import signal
import time
from collections.abc import Hashable, Iterator
from itertools import chain, repeat
from pathlib import Path
from typing import Any

from cli.serving import serve
from shared import logs
from shared.settings import WorkerSettings
from worker.engine.protocol import Engine, EngineInfo, Output, Report, Request
from worker.loading import load as loading
from worker.loading.load import load_model
from worker.model import Model
from worker.text.profile import TextProfile
from worker.text.vocabulary import Vocabulary


@dataclasses.dataclass(frozen=True)
class Quirks:
    # A tiny model is too fast to be caught in the middle of a reply.
    step_seconds: float = 0.0
    load_seconds: float = 0.0
    is_free: bool = False
    is_parrot: bool = False
    # The folder of a `ScriptedEngine`.
    script: Path | None = None


class FaultyEngine:
    """A prompt that begins with `!raise@3` makes the step raise once its reply has 3 tokens; likewise `!oom`,
    `!crash` and `!spin`. SIGUSR1 hangs the next step for ever, and after SIGUSR2 every step raises."""

    def __init__(self, engine: Engine, vocabulary: Vocabulary, step_seconds: float, signals: set[int]) -> None:
        self.info = engine.info
        self._engine, self._vocabulary, self._step_seconds, self._signals = engine, vocabulary, step_seconds, signals
        self._faults: dict[Hashable, tuple[str, int]] = {}

    def __getattr__(self, name: str) -> Any:
        return getattr(self._engine, name)

    def add(self, request: Request) -> None:
        if fault := re.match(r"!(raise|oom|crash|spin)@(\d+)", self._vocabulary.decode(request.prompt[:12])):
            self._faults[request.id] = (fault[1], int(fault[2]) - len(request.output))
        self._engine.add(request)

    def abort(self, request_id: Hashable) -> None:
        self._faults.pop(request_id, None)
        self._engine.abort(request_id)

    def step(self) -> list[Output]:
        if self._step_seconds:
            time.sleep(self._step_seconds)
        while signal.SIGUSR1 in self._signals:
            time.sleep(1)
        if signal.SIGUSR2 in self._signals:
            raise RuntimeError("the device is lost")
        outputs = self._engine.step()
        for output in outputs:
            if output.id in self._faults:
                kind, remaining = self._faults[output.id]
                self._faults[output.id] = (kind, remaining - len(output.tokens))
                if remaining < len(output.tokens):
                    if kind == "crash":
                        os.kill(os.getpid(), signal.SIGKILL)
                    if kind == "spin":  # Without ever releasing the GIL.
                        sum(range(10**15))
                    raise MemoryError("out of memory") if kind == "oom" else RuntimeError("a kernel failed")
        return outputs


class FreeEngine(Engine):
    """Repeats each prompt's last token, so that what is measured is everything but the model."""

    progress = 0

    def __init__(self, info: EngineInfo) -> None:
        self.info = dataclasses.replace(info, name="free")
        self._tokens: dict[Hashable, int] = {}

    def add(self, request: Request) -> None:
        self._tokens[request.id] = request.prompt[-1]

    def abort(self, request_id: Hashable) -> None:
        self._tokens.pop(request_id, None)

    def step(self) -> list[Output]:
        return [Output(request_id, [token]) for request_id, token in self._tokens.items()]


class ParrotEngine(Engine):
    """Says what stands in the prompt's last «quotes», or else the whole prompt, so that a test can script a reply."""

    progress = 0

    def __init__(self, info: EngineInfo, text: TextProfile) -> None:
        self.info, self._text = info, text
        self._lines: dict[Hashable, Iterator[int]] = {}

    def add(self, request: Request) -> None:
        vocabulary = self._text.vocabulary
        prompt = vocabulary.decode(request.prompt)
        line = self.reply_to(prompt)
        ids = vocabulary.encode(line, add_special_tokens=False)[len(request.output) :]
        self._lines[request.id] = chain(ids, repeat(min(self._text.eos_ids)))

    def reply_to(self, prompt: str) -> str:
        return [prompt.replace("<|", "[").replace("|>", "]"), *re.findall("«(.*?)»", prompt, re.DOTALL)][-1]

    def abort(self, request_id: Hashable) -> None:
        self._lines.pop(request_id, None)

    def step(self) -> list[Output]:
        return [Output(request_id, [next(line)]) for request_id, line in self._lines.items()]


class ScriptedEngine(ParrotEngine):
    """For prompts that a test does not write itself. It says what the first `*.reply` file of its folder holds, and
    puts the prompt in that file's place, as `*.prompt`."""

    def __init__(self, info: EngineInfo, text: TextProfile, folder: Path) -> None:
        super().__init__(info, text)
        self._folder = folder

    def reply_to(self, prompt: str) -> str:
        if not (file := min(self._folder.glob("*.reply"), default=None)):
            return "The script has ended."
        reply = file.read_text()
        file.with_suffix(".prompt").write_text(prompt)
        file.unlink()
        return reply


def slow_down(step_seconds: float) -> None:
    """Every model that this process or a fork of it loads from now on, if it generates text."""

    def load(*arguments: Any) -> Model:
        model = load_model(*arguments)
        if model.engine.info.task != "generate":
            return model
        return dataclasses.replace(model, engine=FaultyEngine(model.engine, model.text.vocabulary, step_seconds, set()))

    loading.load_model = load  # type: ignore[assignment]


def run_worker(name: str, folder: Path, quirks: Quirks, values: dict[str, Any]) -> None:
    settings, signals = WorkerSettings(**values), set[int]()
    logs.configure("worker", settings.log_level, settings.log_format)
    for number in (signal.SIGUSR1, signal.SIGUSR2):
        signal.signal(number, lambda received, _: signals.add(received))

    def load(report: Report) -> Model:
        time.sleep(quirks.load_seconds)
        model = load_model(str(folder), settings, report)
        inner = FreeEngine(model.engine.info) if quirks.is_free else model.engine
        inner = ParrotEngine(inner.info, model.text) if quirks.is_parrot else inner
        inner = ScriptedEngine(inner.info, model.text, quirks.script) if quirks.script else inner
        return dataclasses.replace(
            model, engine=FaultyEngine(inner, model.text.vocabulary, quirks.step_seconds, signals)
        )

    serve(name, load, settings)

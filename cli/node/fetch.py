"""Downloads and checks a model's files ahead of its worker. It runs as a process, since a download cannot be stopped
in any other way, and prints a line of JSON for each step."""

import asyncio
import json
import os
import signal
import sys
from contextlib import suppress
from dataclasses import dataclass

from cli.assignment import PYTHON, Assignment
from shared.errors import FatalError, brief
from shared.system.children import describe_exit, dying_with_parent


@dataclass
class Fetch:
    progress: str = "looking for the model"
    completed: int = 0
    total: int = 0
    # One of these is set at its end.
    weight_bytes: int | None = None
    error: str = ""

    async def run(self, assignment: Assignment, turns: asyncio.Semaphore) -> None:
        try:
            async with turns:
                await self._run(assignment)
        except Exception as error:
            self.error = f"Its download failed: {brief(error)}."

    async def _run(self, assignment: Assignment) -> None:
        pipe, preexec = asyncio.subprocess.PIPE, dying_with_parent(signal.SIGKILL)
        child = await asyncio.create_subprocess_exec(
            *PYTHON, __name__, stdin=pipe, stdout=pipe, start_new_session=True, preexec_fn=preexec
        )
        assert child.stdin
        assert child.stdout
        try:
            child.stdin.write(assignment.model_dump_json().encode())
            child.stdin.close()
            async for line in child.stdout:
                vars(self).update(json.loads(line))
            status = await child.wait()
        finally:
            with suppress(ProcessLookupError):
                child.kill()
        if self.weight_bytes is None and not self.error:
            self.error = f"Its download ended with {describe_exit(status)}."


def main() -> None:
    from worker.loading.checkpoint import locate, weight_files_of
    from worker.loading.hub_progress import Downloaded
    from worker.text.templates import read_template

    results, sys.stdout = sys.stdout, sys.stderr

    def say(**fields: object) -> None:
        print(json.dumps(fields), file=results, flush=True)

    def report(progress: str) -> None:
        say(progress=progress, **vars(progress) if isinstance(progress, Downloaded) else {})

    assignment = Assignment.model_validate_json(sys.stdin.buffer.read())
    settings = assignment.settings
    try:
        if settings.chat_template:
            read_template(settings.chat_template)
        path = locate(assignment.spec.source, report, settings, with_weights=not settings.engine_url)
        files = [] if settings.engine_url else weight_files_of(path)
        say(weight_bytes=sum(file.stat().st_size for file in files))
    except Exception as error:
        say(error=str(error) if isinstance(error, FatalError) else f"Its files cannot be read: {brief(error)}.")
    os._exit(0)  # An orderly shutdown would wait for a download that was given up on.


if __name__ == "__main__":
    main()

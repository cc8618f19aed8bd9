"""Keeps child processes running, and leaves none behind."""

import logging
import os
import signal
import subprocess
import tempfile
import time
from collections.abc import Callable
from dataclasses import dataclass, field

from shared.errors import FatalError
from shared.system.children import describe_exit, dying_with_parent

logger = logging.getLogger(__name__)

# A child that dies this many times in a row, each within STABLE_AFTER seconds of starting, is in a crash loop.
MAX_QUICK_DEATHS = 5
STABLE_AFTER = 60.0
# The exit status of a child that could not start. If it never has, a restart will not help.
EXIT_HOPELESS = 78
# The same, for want of memory that others may give up.
EXIT_NO_ROOM = 75
# Has a node's worker finish its replies, and stop. It allows itself an hour.
FINISH_SIGNAL = signal.SIGUSR1
_LONGEST_DISMISSAL = 3700
_FIRST_PAUSE = 0.25


@dataclass
class Child:
    name: str
    command: list[str]
    environment: dict[str, str] = field(default_factory=dict)
    stdin: bytes = b""
    stop_signal: signal.Signals = signal.SIGTERM
    stop_timeout: float = 5
    # Where to look if it will not run.
    hint: str = ""
    # Gives the newest dead letter. A crash caused by a dead-lettered request does not count toward MAX_QUICK_DEATHS.
    newest_dead_letter: Callable[[], object] = lambda: None
    # Called when it has exited with an error. It may mend the cause, or raise FatalError to name it.
    on_error: Callable[[], None] = lambda: None
    # If it cannot start, the others go on without it.
    is_optional: bool = False
    is_wanted: bool = True
    # The status with which an optional child was given up on.
    failed_with: int | None = None
    dismissed_at: float = 0
    seen_dead_letter: object = None
    process: subprocess.Popen[bytes] | None = None
    last_pid: int = 0
    started_at: float = 0
    restart_at: float = 0
    quick_deaths: int = 0

    def want(self, is_wanted: bool) -> None:
        """The supervisor starts a child that is wanted. One that no longer is gets time to finish."""
        self.is_wanted, self.dismissed_at, self.restart_at, self.quick_deaths = is_wanted, time.monotonic(), 0, 0
        if self.process and not is_wanted:
            self.process.send_signal(FINISH_SIGNAL)

    def start(self) -> None:
        self.started_at = time.monotonic()
        with tempfile.TemporaryFile() as stdin:
            stdin.write(self.stdin)
            stdin.seek(0)
            # In a session of its own, Ctrl-C reaches only the supervisor, which stops the children in order.
            self.process = subprocess.Popen(
                self.command,
                env=os.environ | self.environment,
                stdin=stdin,
                start_new_session=True,
                preexec_fn=dying_with_parent(signal.SIGTERM),
            )
        self.last_pid = self.process.pid


class Supervisor:
    def __init__(self) -> None:
        self.stop_requests = 0
        self._stages: list[list[Child]] = []
        for number in (signal.SIGINT, signal.SIGTERM, signal.SIGHUP):
            if number != signal.SIGHUP or signal.getsignal(number) != signal.SIG_IGN:  # nohup ignores it.
                signal.signal(number, self._on_signal)

    def start(self, *children: Child) -> list[Child]:
        """Children that are started together are stopped together, before those started earlier. More may be added
        to the list that it gives."""
        self._stages.append(list(children))
        for child in children:
            if child.is_wanted:
                child.start()
        return self._stages[-1]

    def tend(self) -> None:
        """Restart what has died, with back-off. Raises FatalError for a child that will not stay up."""
        now = time.monotonic()
        for child in (child for stage in self._stages for child in stage):
            if child.process is None:
                if child.is_wanted and now >= child.restart_at:
                    child.start()
            elif (status := child.process.poll()) is not None:
                child.process = None
                try:
                    if child.is_wanted:
                        self._plan_restart(child, status, now)
                except FatalError as error:
                    if not child.is_optional:
                        raise
                    logger.warning("%s", error)
                    child.is_wanted, child.failed_with = False, status
            elif not child.is_wanted and now > child.dismissed_at + _LONGEST_DISMISSAL:
                child.process.kill()

    def stop(self) -> None:
        for stage in reversed(self._stages):
            running = [(child, child.process) for child in stage if child.process]
            for child, process in running:
                process.send_signal(child.stop_signal)
            asked_at = time.monotonic()
            for child, process in running:
                # A second Ctrl-C means that the user will not wait.
                while process.poll() is None and time.monotonic() < asked_at + child.stop_timeout:
                    if self.stop_requests > 1:
                        break
                    time.sleep(0.02)
                process.kill()
                process.wait()

    def _plan_restart(self, child: Child, status: int, now: float) -> None:
        how = describe_exit(status)
        if status in (EXIT_HOPELESS, EXIT_NO_ROOM) and not child.restart_at:
            raise FatalError(f"The {child.name} cannot start ({how}), for the reason above.")
        if status > 0:
            child.on_error()
        if (newest := child.newest_dead_letter()) not in (None, child.seen_dead_letter):
            child.seen_dead_letter, child.quick_deaths = newest, 0
        is_quick_death = status != 0 and now - child.started_at < STABLE_AFTER
        child.quick_deaths = child.quick_deaths + 1 if is_quick_death else 0
        if child.quick_deaths >= MAX_QUICK_DEATHS:
            raise FatalError(f"The {child.name} died {MAX_QUICK_DEATHS} times in a row, last with {how}.{child.hint}")
        pause = _FIRST_PAUSE * 2 ** max(child.quick_deaths - 1, 0)
        child.restart_at = now + pause
        logger.warning("The %s ended with %s; restarting it in %g s.", child.name, how, pause)

    def _on_signal(self, *_: object) -> None:
        self.stop_requests += 1

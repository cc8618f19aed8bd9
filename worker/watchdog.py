"""Notices an engine that has hung inside a living process."""

import asyncio
import faulthandler
import os
import signal

from shared.errors import FatalError
from worker.engine.protocol import Engine
from worker.runner import Runner


class HangError(FatalError):
    pass


async def watch(runner: Runner, engine: Engine, hang_timeout: float, threads: int | None) -> None:
    """Raises HangError once a step has gone `hang_timeout` seconds without getting further, and FatalError
    if the engine says that it is broken."""
    # Code that spins while holding the GIL would stop this loop too. A timer on CPU time, which the loop keeps
    # resetting, then prints the stacks and ends the process.
    faulthandler.register(signal.SIGVTALRM, chain=True)
    cpu_allowance = max(hang_timeout, 2) * ((threads or os.cpu_count() or 1) + 1)
    tick = min(hang_timeout / 4, 0.25)
    seen, stalled = runner.activity, 0.0
    while stalled < hang_timeout:
        signal.setitimer(signal.ITIMER_VIRTUAL, cpu_allowance)
        await asyncio.sleep(tick)
        if fault := engine.fault:
            raise FatalError(f"The model cannot generate: {fault}.")
        # Ticks are counted, not the clock, so a process that was paused does not wake to find itself hung.
        activity = runner.activity
        seen, stalled = activity, stalled + tick if activity is not None and activity == seen else 0.0
    raise HangError(f"The engine made no progress for {hang_timeout:g} s (--hang-timeout), so this worker is ending.")

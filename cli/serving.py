"""Runs a worker as this process, and gives its end an exit status."""

import asyncio
import logging
import os
import signal
import sys
import tempfile
from typing import NoReturn

import uvloop

from cli.assignment import Assignment
from cli.following import Follower
from cli.supervisor import EXIT_HOPELESS, EXIT_NO_ROOM, FINISH_SIGNAL
from shared.errors import FatalError, NoRoomError
from shared.logs import say_last
from shared.settings import WorkerSettings
from shared.system.tasks import Background
from worker.main import Worker
from worker.model import Loader

logger = logging.getLogger(__name__)

_FOLLOW_EVERY = 1.0


def serve(name: str, load: Loader, settings: WorkerSettings, assignment: Assignment | None = None) -> None:
    environment = dict(os.environ)  # Loading changes it.

    async def live() -> NoReturn:
        has_node = bool(assignment and assignment.node)
        worker_id, status, duties = assignment.worker_id if assignment else None, 0, Background()
        is_by_hand = not (assignment and (assignment.node or assignment.is_reload))
        worker = Worker(name, load, settings, is_by_hand=is_by_hand, worker_id=worker_id)
        if follower := assignment and Follower(worker, assignment):
            duties.repeat(follower.look, _FOLLOW_EVERY)
        if has_node:
            asyncio.get_running_loop().add_signal_handler(FINISH_SIGNAL, worker.heartbeat.finish)
        try:
            await worker.run()
            successor = follower and follower.successor
        except FatalError as error:
            status = 1 if worker.has_served else EXIT_NO_ROOM if isinstance(error, NoRoomError) else EXIT_HOPELESS
            if successor := assignment.fallback if assignment and not worker.has_served else None:
                logger.error("%s The worker goes back to the definition that it had.", error)
            else:
                say_last(f"baton worker: {error}")
        worker.close()
        if successor and not (worker.was_told_to_stop or worker.heartbeat.is_removed):
            _become(successor, environment)
        # The engine's thread may be deep in a step, or hung: an orderly shutdown would wait for it or crash under it.
        os._exit(status)

    uvloop.run(live())


def _become(assignment: Assignment, environment: dict[str, str]) -> NoReturn:
    """The process keeps its id, so whatever started it sees no end."""
    with tempfile.TemporaryFile() as file:
        file.write(assignment.model_copy(update={"is_reload": True}).model_dump_json().encode())
        file.seek(0)
        os.dup2(file.fileno(), 0)
    signal.set_wakeup_fd(-1)
    sys.stderr.flush()
    os.execve(sys.executable, assignment.command, environment)

"""Runs a worker as this process, and gives its end an exit status."""

import os
from typing import NoReturn

import uvloop

from cli.supervisor import EXIT_HOPELESS, EXIT_NO_ROOM
from shared.errors import FatalError, NoRoomError
from shared.logs import say_last
from shared.settings import WorkerSettings
from worker.main import Worker
from worker.model import Loader


def serve(name: str, load: Loader, settings: WorkerSettings) -> None:
    async def live() -> NoReturn:
        worker, status = Worker(name, load, settings), 0
        try:
            await worker.run()
        except FatalError as error:
            say_last(f"baton worker: {error}")
            status = 1 if worker.has_served else EXIT_NO_ROOM if isinstance(error, NoRoomError) else EXIT_HOPELESS
        worker.close()
        # The engine's thread may be deep in a step, or hung: an orderly shutdown would wait for it or crash under it.
        os._exit(status)

    uvloop.run(live())

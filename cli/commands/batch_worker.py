"""`baton batch-worker`"""

import argparse
import os
import signal
import sys

from api.batches.service import serve
from cli.supervisor import EXIT_HOPELESS
from shared.errors import FatalError
from shared.logs import say_last
from shared.settings import BatchSettings


def run(settings: BatchSettings, _: argparse.Namespace) -> None:
    for number in (signal.SIGTERM, signal.SIGINT):
        signal.signal(number, lambda *_: os._exit(0))  # All that it has done is in Redis.
    try:
        serve(settings)
    except FatalError as error:
        say_last(f"baton batch-worker: {error}")
        sys.exit(EXIT_HOPELESS)

"""`baton pull`"""

import argparse
import os
import sys
from functools import cache

from cli.models import require_packages
from shared.errors import FatalError
from shared.logs import say_last
from shared.models.spec import as_hub_id
from shared.settings import PullSettings


def run(settings: PullSettings, arguments: argparse.Namespace) -> None:
    require_packages("worker")
    from worker.loading.load import pull  # It needs the packages just checked for.

    @cache  # So that each step is said once.
    def report(progress: str) -> None:
        print(f"{arguments.model}: {progress}.", file=sys.stderr)

    status = 0
    try:
        print(pull(as_hub_id(arguments.model) or arguments.model, settings, report), flush=True)
    except FatalError as error:
        say_last(f"baton pull: {error}")
        status = 1
    except KeyboardInterrupt:
        status = 130
    # A download that was given up on cannot be stopped, and an orderly shutdown would wait for its threads.
    os._exit(status)

"""`baton worker`"""

import argparse
from functools import partial

from cli.models import require_packages, served_name
from shared.settings import WorkerSettings


def run(settings: WorkerSettings, arguments: argparse.Namespace) -> None:
    require_packages("worker")
    from cli.serving import serve  # These need the packages just checked for.
    from worker.load import load_model

    serve(served_name(arguments.model, settings.name), partial(load_model, arguments.model, settings), settings)

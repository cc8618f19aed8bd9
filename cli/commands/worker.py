"""`baton worker`"""

import argparse
from functools import partial

from cli.models import require_packages, served_name
from shared.errors import FatalError
from shared.settings import WorkerSettings


def run(settings: WorkerSettings, arguments: argparse.Namespace) -> None:
    require_packages("worker")
    from cli.serving import serve  # These need the packages just checked for.
    from worker.load import load_model

    name = served_name(arguments.model, settings.name)
    if name in settings.adapters:
        raise FatalError(f"An adapter cannot have the name of its model, {name}.")
    serve(name, partial(load_model, arguments.model, settings), settings)

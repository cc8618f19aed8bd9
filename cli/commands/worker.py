"""`baton worker`"""

import argparse
import logging
from typing import TYPE_CHECKING

from cli.models import find_models, require_packages
from shared.errors import FatalError
from shared.settings import WorkerSettings

if TYPE_CHECKING:
    from worker.engine.protocol import Report
    from worker.model import Model

logger = logging.getLogger(__name__)


def run(settings: WorkerSettings, arguments: argparse.Namespace) -> None:
    require_packages("worker")
    from cli.serving import serve  # It needs the packages just checked for.

    model, *others = find_models([arguments.model], settings)
    if others:
        names = ", ".join(one.name for one in (model, *others))
        raise FatalError(f"{arguments.model} holds several models; choose one with --name: {names}.")
    if spec := model.spec:
        given = settings.model_dump(exclude_unset=True)
        # The file's may name an adapter, without which it would be another model.
        given["llama_arguments"] = (
            f"{spec.worker.get('llama_arguments', '')} {given.get('llama_arguments', '')}".strip()
        )
        settings = WorkerSettings(**spec.worker | given)
        for note in spec.notes:
            logger.warning("%s", note)
    if len({model.name, *settings.aliases, *settings.adapters}) <= len(settings.aliases) + len(settings.adapters):
        raise FatalError(f"{model.name}, its aliases and its adapters each need a name of their own.")

    def load(report: "Report") -> "Model":
        from worker.loading.load import load_model  # It takes a while, in which the worker should show as loading.

        return load_model(spec.source if spec else model.given, settings, report, spec)

    serve(model.name, load, settings)

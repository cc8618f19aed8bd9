"""`baton worker`"""

import argparse
import logging
import sys
import time
from typing import TYPE_CHECKING

from cli.assignment import Assignment, flags_of
from cli.connection import UnreachableError, with_link
from cli.models import Served, find_models, require_packages
from shared.errors import FatalError
from shared.models.definitions import Definition, Definitions
from shared.queue.job_queue import JobQueue
from shared.redis.link import Link
from shared.settings import WorkerSettings

if TYPE_CHECKING:
    from worker.engine.protocol import Report
    from worker.model import Model

logger = logging.getLogger(__name__)


def run(settings: WorkerSettings, arguments: argparse.Namespace) -> None:
    require_packages("worker")
    from cli.serving import serve  # It needs the packages just checked for.

    if arguments.assigned:
        assignment = Assignment.model_validate_json(sys.stdin.buffer.read())
    else:
        assignment = _assign(arguments.model, settings)
    spec, settings = assignment.spec, assignment.settings

    def load(report: "Report") -> "Model":
        from worker.loading.load import load_model  # It takes a while, in which the worker should show as loading.

        return load_model(spec.source, settings, report, spec)

    serve(spec.name, load, settings, assignment)


def _assign(given: str, settings: WorkerSettings) -> Assignment:
    model, *others = find_models([given], settings)
    if others:
        names = ", ".join(one.name for one in (model, *others))
        raise FatalError(f"{given} holds several models; choose one with --name: {names}.")
    for note in model.spec.notes:
        logger.warning("%s", note)
    definitions = _read_definitions(settings.redis_url, model)
    if definition := model.definition_in(definitions):
        if settings.name in (None, definition.name):
            return Assignment.following(definition, flags_of(settings))
        copy = definition.model_copy(update={"spec": definition.spec.model_copy(update={"name": model.name})})
        return Assignment.following(copy, {"aliases": []} | flags_of(settings)).model_copy(update={"revision": ""})
    return Assignment.of(model.spec, flags_of(settings))


def _read_definitions(url: str, model: Served) -> dict[str, Definition]:
    """Redis may start later than we do. A bare name waits for it, or it might be fetched as a stranger's model."""

    async def read(link: Link) -> dict[str, Definition]:
        if model.is_a_bare_name and await JobQueue(link, model.given).is_removed():
            raise FatalError(f"{model.given} has been removed; `baton models add` defines it again.")
        return await Definitions(link).read()

    has_said = False
    while True:
        try:
            return with_link(url, read)
        except UnreachableError as error:
            if not model.is_a_bare_name:
                return {}
            if not has_said:
                logger.warning("Waiting for Redis, which may define %s. %s", model.given, error)
            has_said = True
        time.sleep(0.5)

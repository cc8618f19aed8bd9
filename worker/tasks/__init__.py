"""The kinds of job that a worker runs, a file for each."""

from importlib import import_module

from shared.jobs import Job
from worker.model import Model
from worker.tasks.base import AnyTask

# Each module here has a dict called TASKS, from a kind of job to its task.
_MODULES = ["generate", "pool", "tokenize", "transcribe", "speak", "draw"]

_TASKS: dict[str, type[AnyTask]] = {
    job_type.kind: task for module in _MODULES for job_type, task in import_module(f"{__name__}.{module}").TASKS.items()
}


def tasks_for(model: Model) -> dict[str, type[AnyTask]]:
    return {kind: task for kind, task in _TASKS.items() if task.is_served_by(model, kind)}


def task_of(job: Job, model: Model) -> AnyTask:
    """Raises RequestError if the model cannot do what the job asks."""
    job.check(model.abilities)
    return _TASKS[job.task](job, model)

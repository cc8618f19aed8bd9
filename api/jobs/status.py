"""What a client is told of a job that it reads later."""

from typing import Any, Literal, NotRequired

from typing_extensions import TypedDict

from api.dialects.media.images_reply import ImageProgress
from api.http.errors import ErrorDetail
from shared.jobs import Job

Status = Literal["queued", "running", "completed", "failed", "cancelled"]


class JobStatus(TypedDict):
    id: str
    """The job's id, which is its request's `x-request-id`."""
    object: Literal["job"]
    url: str
    """Where to read or cancel it."""
    model: str
    """The model that it is for."""
    created: int
    """When the request arrived, in Unix time."""
    status: Status
    """How far it has got."""
    result: Any
    """Once it has completed, what the request would have returned. A file is in base64."""
    error: ErrorDetail | None
    """Why it failed, or that it was cancelled."""
    progress: NotRequired[ImageProgress | None]
    """How far a running job that draws has got."""


def describe_job(job_id: str, job: Job, status: Status) -> JobStatus:
    return {
        "id": job_id,
        "object": "job",
        "url": f"/v1/jobs/{job_id}",
        "model": job.name,
        "created": job.created,
        "status": status,
        "result": None,
        "error": None,
    }

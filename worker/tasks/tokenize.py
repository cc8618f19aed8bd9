"""Jobs that only tokenise or detokenise, and never reach the engine."""

from shared.chunks import Delta
from shared.errors import Code, RequestError
from shared.jobs import Job
from worker.engine.protocol import EngineInfo
from worker.tasks.base import check_job
from worker.text.profile import TextProfile
from worker.text.prompts import read_prompts

# A count is most wanted for a prompt that may be too long, so the limit here is far beyond any context.
MAX_SIZE = 4_000_000


def tokenize(job: Job, profile: TextProfile, engine: EngineInfo) -> Delta:
    check_job(job, profile, engine)
    given, vocabulary = job.prompts[0] if job.prompts else None, profile.vocabulary
    if (size := len(repr(job.messages)) if given is None else len(given)) > MAX_SIZE:
        raise RequestError(Code.REQUEST_TOO_LARGE, f"The text's length is {size}, over the limit of {MAX_SIZE}.")
    if isinstance(given, list):
        return Delta(0, text=vocabulary.decode(given), finish_reason="stop")
    if given is None:
        return Delta(0, read_prompts(job, profile, MAX_SIZE)[0].ids, finish_reason="stop")
    return Delta(0, vocabulary.encode(given, add_special_tokens=job.adds_special_tokens), finish_reason="stop")

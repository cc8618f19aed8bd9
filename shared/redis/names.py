"""The names of Redis keys. docs/redis.md says what each holds; the Lua scripts derive the same names from `jobs`."""

import re
from dataclasses import dataclass

MODELS = "baton:models"
API_KEYS = "baton:keys"
OPEN_GATEWAYS = "baton:open-gateways"
OPEN_BATCHES = "baton:open-batches"
ERRORS = "baton:errors"
DEFINITIONS = "baton:definitions"
NODES = "baton:nodes"
FOLDERS = "baton:folders"
CHANGES = "baton:changes"
RESTORING = "baton:restoring"
MODEL_NAME = re.compile(r"[A-Za-z0-9][A-Za-z0-9._/:@+-]{0,199}")
MODEL_NAME_RULE = "up to 200 ASCII letters, digits and ._/:@+-, with a letter or a digit first"


@dataclass(frozen=True)
class ModelKeys:
    model: str

    def _key(self, suffix: str) -> str:
        # The braces are a hash tag: they keep one model's keys in one Cluster slot.
        return f"baton:{{{self.model}}}:{suffix}"

    @property
    def jobs(self) -> str:
        return self._key("jobs")

    @property
    def card(self) -> str:
        return self._key("card")

    @property
    def ready(self) -> str:
        return self._key("ready")

    @property
    def dead(self) -> str:
        return self._key("dead")

    @property
    def usage(self) -> str:
        return self._key("usage")

    def usage_on(self, day: str) -> str:
        """`day` is a date in UTC, as YYYY-MM-DD."""
        return self._key(f"usage:{day}")

    @property
    def usage_days(self) -> str:
        return self._key("usage-days")

    @property
    def owed(self) -> str:
        return self._key("owed")

    @property
    def starting(self) -> str:
        return self._key("starting")

    @property
    def keep_alive(self) -> str:
        return self._key("keep-alive")

    @property
    def fence(self) -> list[str]:
        """The stream, and a key that never exists."""
        return [self.jobs, self._key("fence")]

    def doorbell(self, worker_id: str) -> str:
        return self._key(f"doorbell:{worker_id}")

    def job(self, job_id: str) -> str:
        return self._key(f"job:{job_id}")

    def blobs(self, job_id: str) -> str:
        return self._key(f"blobs:{job_id}")

    def chunks(self, job_id: str) -> str:
        return self._key(f"chunks:{job_id}")

    def worker(self, worker_id: str) -> str:
        return self._key(f"worker:{worker_id}")


def response_key(response_id: str) -> str:
    return f"baton:response:{response_id}"


def image_key(name: str) -> str:
    return f"baton:image:{name}"


def limit_keys(api_key_id: str) -> list[str]:
    return [f"baton:limits:{{{api_key_id}}}{suffix}" for suffix in ("", ":open", ":paid", ":reserved")]


def spent_key(api_key_id: str, period: str) -> str:
    return f"baton:limits:{{{api_key_id}}}:spent:{period}"


def index_key(kind: str, owner: str) -> str:
    return f"baton:{kind}-of:{owner}"


def file_keys(file_id: str) -> list[str]:
    """Its description and its parts. A batch's own files have its hash tag, so that one script can write to both."""
    _, tag, *kind = file_id.split("-")
    return [":".join([f"baton:file:{{{tag}}}", *kind, *suffix]) for suffix in ([], ["parts"])]


def batch_keys(batch_id: str) -> list[str]:
    tag = batch_id.removeprefix("batch_")
    own_files = [file_keys(f"file-{tag}-{kind}")[1] for kind in ("output", "errors")]
    return [f"baton:batch:{{{tag}}}", f"baton:batch:{{{tag}}}:finished", *own_files]

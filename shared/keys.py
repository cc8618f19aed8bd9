"""The names of Redis keys. docs/redis.md says what each holds; the Lua scripts derive the same names from `jobs`."""

import re
from dataclasses import dataclass

MODELS = "baton:models"
MODEL_NAME = re.compile(r"[A-Za-z0-9][A-Za-z0-9._/:@+-]{0,199}")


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
    def dead(self) -> str:
        return self._key("dead")

    def job(self, job_id: str) -> str:
        return self._key(f"job:{job_id}")

    def chunks(self, job_id: str) -> str:
        return self._key(f"chunks:{job_id}")

    def worker(self, worker_id: str) -> str:
        return self._key(f"worker:{worker_id}")


def response_key(response_id: str) -> str:
    return f"baton:response:{response_id}"

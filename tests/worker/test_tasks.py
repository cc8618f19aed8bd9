from types import SimpleNamespace

import pytest

from shared.errors import RequestError
from worker.tasks.base import Task


class Careless(Task):
    def admit(self, committed):
        self.choices = [SimpleNamespace(prompt=prompt, finish_reason=None) for prompt in self.job]


def begin(*prompts):
    return Careless(prompts, SimpleNamespace(engine=SimpleNamespace(info=SimpleNamespace(context_length=4)))).begin([])


def test_a_kind_that_gives_the_engine_nothing_to_do_ends_at_once():
    assert (begin(), begin([1])) == ([], None)


@pytest.mark.parametrize("prompt", [[], [1] * 5])
def test_a_prompt_that_the_engine_could_never_run_fails_only_its_job(prompt):
    with pytest.raises(RequestError, match="from 1 to 4"):
        begin([1], prompt)

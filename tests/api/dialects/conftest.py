from types import SimpleNamespace

import anthropic
import openai
import pytest

from bench.harness.checkpoints import THINKING_TEMPLATE
from bench.harness.stack import Stack
from bench.harness.workers import Quirks


@pytest.fixture(scope="package")
def fleet(tmp_path_factory, tiny, tiny_llava, minilm):
    """`parrot` says what stands in «quotes», or else its prompt. `tiny` and `llava` are random, and `minilm` embeds."""
    with Stack(tmp_path_factory.mktemp("dialects")) as stack:
        redis, settings = stack.redis(), {"worker_ttl": 20, "flush_interval": 0}
        stack.worker(
            tiny,
            Quirks(is_parrot=True, step_seconds=0.0002),
            name="parrot",
            chat_template=THINKING_TEMPLATE,
            **settings,
        )
        stack.worker(tiny, aliases="small", **settings)
        stack.worker(tiny_llava, name="llava", **settings)
        stack.worker(minilm, name="minilm", **settings)
        gateway = stack.gateway()
        with (
            openai.OpenAI(base_url=f"{gateway.url}/v1", api_key="one", max_retries=0) as client,
            anthropic.Anthropic(base_url=gateway.url, api_key="one", max_retries=0) as claude,
        ):
            yield SimpleNamespace(stack=stack, redis=redis, gateway=gateway, openai=client, anthropic=claude)

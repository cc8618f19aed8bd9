"""Format 1 as it lies in Redis. These texts never change: a later release must still read them."""

import msgspec
import pytest

from api.jobs.follow import Transcript
from shared.chunks import decode_chunk
from shared.errors import FatalError
from shared.jobs import Sampling, decode_job
from shared.redis.url import RedisUrl

JOB = (
    b'{"model":"m","dialect":"completions","created":1,"seed":7,"prompts":["a",[1]],"n":2,"max_tokens":3,'
    b'"sampling":{"top_p":0.5,"logit_bias":{"4":1.0}},"stop":["x"],"echo":true,"logprobs":0}'
)
LOG = [
    b'{"seq":1,"checksum":0,"accepted":{"worker":"w","fingerprint":"f","prompt_tokens":2}}',
    b'{"seq":2,"checksum":4122249249,"choices":[{"index":0,"ids":[5],"text":"\xc3\xa9","scores":[{"token":["w6k=",-0.5],'
    b'"top":[],"offset":1}],"finish_reason":"stop","cached_tokens":16}]}',
    b'{"seq":3,"checksum":4122249249,"error":{"code":"cancelled","message":"No.","param":null},"done":true}',
]


def test_a_stored_job_is_read_whole():
    job = decode_job(JOB)
    assert (job.prompts, job.num_choices, job.sampling) == (["a", [1]], 4, Sampling(top_p=0.5, logit_bias={4: 1}))
    assert msgspec.json.encode(job) == JOB


def test_a_stored_log_is_read_whole_and_its_checksums_hold():
    transcript = Transcript()
    assert all(transcript.add(decode_chunk(text), text) for text in LOG)
    assert (transcript.has_ended, transcript.fingerprint, transcript.history()) == (True, "f", LOG)
    assert [msgspec.json.encode(chunk) for chunk in transcript.unread] == LOG


def test_a_url_gives_its_nodes_and_options_and_a_label_without_secrets():
    url = RedisUrl.parse("rediss+sentinel://me:p%40ss@a,[::1]:7/main/3?sentinel_password=other")
    assert (url.topology, url.nodes, url.service) == ("sentinel", [("a", 26379), ("::1", 7)], "main")
    assert url.options == {"username": "me", "password": "p@ss", "db": 3, "ssl": True}
    assert url.sentinel_options == {"username": None, "password": "other", "ssl": True}
    assert url.label == "a,[::1]:7"


@pytest.mark.parametrize(
    ("url", "cause"),
    [
        ("localhost:6379", "must look like"),
        ("redis://:hunter2/x@host", "percent-encode"),
        ("redis://:hunter2?x@host", "percent-encode"),
        ("redis://a,b", "several hosts"),
        ("redis+sentinel://a", "name its master"),
        ("redis://a?socket_timeout=soon", "socket_timeout"),
    ],
)
def test_a_bad_url_is_explained_without_its_password(url, cause):
    with pytest.raises(FatalError, match=cause) as raised:
        RedisUrl.parse(url)
    assert "hunter2" not in str(raised.value)

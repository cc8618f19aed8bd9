"""A field that would change the answer is honoured or refused, in any server's spelling and in every dialect."""

import json

import jsonschema
import pytest
from transformers import AutoTokenizer

from api.dialects import dialects
from api.http.body import validate
from bench.harness.checkpoints import write_tiny
from bench.harness.workers import Quirks
from shared.errors import RequestError
from shared.jobs import Sampling, Truncation
from tests.api.dialects.samples import TRIP, Trip, user
from tests.client import http

BODIES = {
    "chat": {"messages": user("Hi")},
    "completions": {"prompt": "Hi"},
    "responses": {"input": "Hi"},
    "messages": {"messages": user("Hi"), "max_tokens": 300},
    "fim": {"prompt": "Hi"},
    "infill": {"input_prefix": "Hi", "input_suffix": ""},
    "fastchat": {"prompt": "Hi"},
}
SCHEMAS = [
    {"response_format": {"type": "json_schema", "json_schema": {"name": "trip", "schema": TRIP}}},
    {"response_format": {"type": "json_schema", "json_schema": TRIP}},
    {"response_format": {"type": "json_schema", "schema": TRIP}},
    {"response_format": {"type": "json_schema", "value": {"name": "trip", "schema": TRIP}}},
    {"response_format": {"type": "json_object", "schema": TRIP}},
    {"response_format": {"type": "json_object", "value": TRIP}},
    {"response_format": {"type": "json", "value": json.dumps(TRIP)}},
    {"response_format": {"type": "json_object"}, "json_schema": TRIP},
    {"grammar": {"type": "json", "value": TRIP}},
    {"json_schema": TRIP, "grammar": ""},
    {"guided_json": TRIP},
    {"structured_outputs": {"json": TRIP}},
    {"output_config": {"format": {"type": "json_schema", "schema": TRIP}}},
]
# A request's fields, and what its job must have.
HONOURED = [
    ({"repeat_penalty": 1.2, "repeat_last_n": 64}, "sampling", Sampling(repetition_penalty=1.2, repetition_window=64)),
    ({"top_k": 3.0, "min_p": 0.1, "presence_penalty": 1}, "sampling", Sampling(top_k=3, min_p=0.1, presence_penalty=1)),
    ({"logit_bias": [[5, 1.5], [6, False]]}, "sampling", Sampling(logit_bias={5: 1.5, 6: -100})),
    ({"do_sample": False}, "sampling", Sampling(temperature=0)),
    ({"stop": "a", "stop_sequences": ["b"]}, "stop", ["a", "b"]),
    ({"random_seed": 7}, "seed", 7),
    ({"ignore_eos": True}, "ignore_eos", True),
    ({"truncate_prompt_tokens": 9}, "truncation", Truncation("tokens", 9)),
    ({"truncate": 9}, "truncation", Truncation("tokens", 9)),
    ({"chat_template_kwargs": {"a": 1}}, "template_options", {"a": 1}),
    ({"thinking": {"type": "disabled"}}, "template_options", {"enable_thinking": False}),
    ({"enable_thinking": True}, "template_options", {"enable_thinking": True}),
    ({"reasoning": {"effort": "high"}}, "template_options", {"reasoning_effort": "high"}),
    ({"reasoning_effort": "high"}, "template_options", {"reasoning_effort": "high"}),
]
# Each with a value that asks for something, and one that does not.
REFUSED = {
    "typical_p": (0.9, 1.0),
    "mirostat": (2, 0),
    "dry_multiplier": (0.8, 0),
    "xtc_probability": (0.5, 0.0),
    "top_n_sigma": (1, -1),
    "samplers": (["top_k"], []),
    "lora": ([{"id": 0, "scale": 1}], []),
    "min_tokens": (5, 0),
    "bad_words": (["a"], []),
    "prompt_logprobs": (0, None),
    "skip_special_tokens": (False, True),
    "documents": ([{"text": "a"}], []),
    "watermark": (True, False),
    "adapter_id": ("a", ""),
    "mcp_servers": ([{}], []),
}


def job_for(dialect, fields):
    return validate(dialects()[dialect].request, {"model": "m"} | BODIES[dialect] | fields).to_job(dialect)


@pytest.mark.parametrize("dialect", BODIES)
def test_each_spelling_means_the_same_in_every_dialect(dialect):
    for fields, name, expected in HONOURED:
        assert getattr(job_for(dialect, fields), name) == expected, fields
    for fields in SCHEMAS:
        assert job_for(dialect, fields).constraint.value == TRIP, fields
    for fields in ({"response_format": {"type": "regex", "value": "a+"}}, {"regex": "a+"}, {"guided_regex": "a+"}):
        assert job_for(dialect, fields).constraint.value == "a+"
    for limit in ("max_tokens", "max_completion_tokens", "max_output_tokens", "max_new_tokens", "n_predict"):
        assert job_for(dialect, {limit: 7}).max_tokens == 7 or dialect == "messages"  # It requires its own.


@pytest.mark.parametrize("dialect", BODIES)
@pytest.mark.parametrize("field", REFUSED)
def test_what_cannot_be_honoured_is_refused_by_name_unless_it_asks_for_nothing(dialect, field):
    asking, harmless = REFUSED[field]
    assert job_for(dialect, {field: harmless}).sampling == Sampling()
    with pytest.raises(RequestError) as refused:
        job_for(dialect, {field: asking})
    assert refused.value.failure.param == field


@pytest.mark.parametrize(
    "fields", [{"repeat_last_n": 8}, {"truncate": 8}, {"suffix": "a"}, {"grammar": 'root ::= "a"'}]
)
def test_a_worker_that_would_pass_over_a_field_is_not_given_the_job(fields):
    assert (job_for("completions", {}).stored_format, job_for("completions", fields).stored_format) == (1, 2)


@pytest.mark.parametrize("dialect", ["chat", "completions", "responses", "messages"])
def test_a_schema_in_tgis_spelling_is_enforced(fleet, dialect):
    body = {"model": "tiny", "seed": 1, "response_format": {"type": "json_object", "value": TRIP}, "max_tokens": 300}
    reply = http.post(fleet.gateway.url + dialects()[dialect].path, json=BODIES[dialect] | body).json()
    [piece] = reply.get("choices") or reply.get("content") or reply["output"][0]["content"]
    assert Trip.model_validate_json(piece.get("text") or piece["message"]["content"])


@pytest.fixture(scope="module")
def coder(fleet, tmp_path_factory):
    tokenizer = AutoTokenizer.from_pretrained(folder := write_tiny(tmp_path_factory.mktemp("coder"), vocab_size=264))
    tokenizer.add_tokens(["<|fim_prefix|>", "<|fim_suffix|>", "<|fim_middle|>", "<|file_sep|>"])
    tokenizer.save_pretrained(folder)
    worker = fleet.stack.worker(folder, Quirks(is_parrot=True), name="coder", worker_ttl=20)
    yield lambda path, **body: http.post(fleet.gateway.url + path, json={"model": "coder", "max_tokens": 200} | body)
    worker.kill()


def test_the_middle_is_filled_in_on_each_of_its_routes(coder):
    expected = "[fim_prefix]def [fim_suffix]: pass[fim_middle]"
    assert coder("/v1/completions", prompt="def ", suffix=": pass").json()["choices"][0]["text"] == expected
    [choice] = coder("/v1/fim/completions", prompt="def ", suffix=": pass").json()["choices"]
    assert choice["message"]["content"] == expected
    asked = {"input_prefix": "de", "prompt": "f ", "input_suffix": ": pass"}
    whole = coder("/infill", **asked).json()
    assert (whole["content"], whole["stop_type"], whole["tokens_evaluated"]) == (expected, "eos", 13)
    lines = coder("/infill", stream=True, **asked).text.splitlines()
    events = [json.loads(line[6:]) for line in lines if line.startswith("data: ")]
    assert ("".join(event["content"] for event in events), events[-1]["stop"]) == (expected, True)


def test_a_middle_ends_where_the_model_begins_another_file(coder):
    [choice] = coder("/v1/completions", prompt="«x = 1<|file_sep|>more»", suffix="\n").json()["choices"]
    assert (choice["text"], choice["finish_reason"]) == ("x = 1", "stop")


@pytest.mark.parametrize("dialect", ["fim", "infill"])
def test_a_model_without_the_tokens_says_so(fleet, dialect):
    response = http.post(fleet.gateway.url + dialects()[dialect].path, json={"model": "tiny"} | BODIES[dialect])
    assert (response.status_code, "no tokens for fill-in-the-middle" in response.text) == (400, True)


@pytest.mark.parametrize(
    "dialect", [name for name, one in dialects().items() if one.request.media_type.endswith("json")]
)
def test_every_dialects_errors_are_as_the_openapi_document_declares(fleet, dialect):
    document, path = http.get(f"{fleet.gateway.url}/openapi.json").json(), dialects()[dialect].path
    response = http.post(fleet.gateway.url + path, json={"model": 5})
    declared = document["paths"][path]["post"]["responses"]
    content = declared.get(str(response.status_code), declared["4XX"])["content"]
    schema = content[response.headers["content-type"]]["schema"]
    jsonschema.validate(json.loads(response.content.rstrip(b"\0")), schema | {"components": document["components"]})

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
from tests.api.dialects.samples import IMAGE, TRIP, Trip, user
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
    ({"stop_sequences": "a"}, "stop", ["a"]),
    ({"json_schema": "", "response_format": {"type": "text", "json_schema": {}}}, "constraint", None),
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
def test_any_dialect_may_ask_for_a_prompt_that_fits(dialect):
    assert job_for(dialect, {"truncation": "auto"}).truncation == Truncation(
        "tokens" if dialect == "infill" else "messages"
    )


def test_infill_takes_what_llama_cpps_plug_ins_always_send():
    usual = {"n_indent": 4, "samplers": ["top_k", "top_p", "infill"], "t_max_prompt_ms": 500, "t_max_predict_ms": 1000}
    assert [job_for("infill", usual | {"n_predict": limit}).max_tokens for limit in (128, 0)] == [128, 0]


def test_a_past_turn_may_have_another_servers_shape():
    calls = [{"function": {"name": "f", "arguments": one}} for one in ({"a": 1}, None)]
    turn = {
        "role": "assistant",
        "content": [{"type": "thinking", "thinking": "Hm"}],
        "refusal": "No",
        "tool_calls": calls,
    }
    [message] = job_for("chat", {"messages": [turn]}).messages
    assert (message["reasoning_content"], message["content"]) == ("Hm", "No")
    assert [call["function"]["arguments"] for call in message["tool_calls"]] == ['{"a": 1}', "{}"]


def test_a_fault_in_a_tools_function_is_named_by_its_whole_path():
    with pytest.raises(RequestError, match=r"tools\[0\]\.function\.name: Field required"):
        job_for("chat", {"tools": [{"type": "function", "function": {}}]})


@pytest.mark.parametrize("dialect", ["chat", "responses"])
@pytest.mark.parametrize("shape", [{"schema": TRIP}, {"json_schema": {"name": "trip", "schema": TRIP}}])
def test_chat_and_responses_take_each_others_form_of_a_schema(dialect, shape):
    assert job_for(dialect, {"text": {"format": {"type": "json_schema"} | shape}}).constraint.value == TRIP


@pytest.mark.parametrize("schema", [1, "x", True, None])
def test_a_wrapped_schema_that_is_none_is_refused(schema):
    with pytest.raises(RequestError, match=r"json_schema\.schema"):
        job_for("chat", {"json_schema": {"schema": schema}})


def test_messages_takes_openais_switch_of_parallel_calls():
    asked = {"tools": [{"name": "book", "input_schema": TRIP}], "parallel_tool_calls": False}
    assert job_for("messages", asked).parallel_calls is False


def test_two_reasoning_items_in_a_row_are_both_kept():
    thoughts = [{"type": "reasoning", "content": [{"type": "reasoning_text", "text": text}]} for text in "ab"]
    assert job_for("responses", {"input": [*user("Go"), *thoughts]}).messages[1]["reasoning_content"] == "a\nb"


def test_an_image_before_the_start_of_a_reply_is_new(fleet):
    messages = [{"role": "user", "content": [{"type": "image_url", "image_url": IMAGE}]}]
    body = {"model": "tiny", "messages": [*messages, {"role": "assistant", "content": "It is"}], "max_tokens": 1}
    url = f"{fleet.gateway.url}/v1/chat/completions"
    assert [http.post(url, json=body | {"continue_final_message": one}).status_code for one in (True, False)] == [
        400,
        200,
    ]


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

"""FastChat's routes and command lines, and LocalAI's routes."""

import itertools
import json
import shlex

import pytest

from bench.harness.workers import Quirks
from cli.arguments import read
from shared.errors import FatalError
from tests.api.dialects.samples import IMAGE, user
from tests.client import Stream, http, story

PICTURE = IMAGE.partition(",")[2]


def call(fleet, route, **body):
    return http.post(fleet.gateway.url + route, json=body).raise_for_status().json()


def frames(fleet, **body):
    content = http.post(f"{fleet.gateway.url}/worker_generate_stream", json=body).raise_for_status().content
    return [json.loads(frame) for frame in content.split(b"\0") if frame]


def test_the_controller_lists_models_and_names_the_gateway_as_their_worker(fleet):
    assert http.post(f"{fleet.gateway.url}/refresh_all_workers").json() is None
    assert {"parrot", "small", "llava", "minilm"} <= set(call(fleet, "/list_models")["models"])
    assert call(fleet, "/list_multimodal_models") == {"models": ["llava"]}
    assert not {"llava", "minilm"} & set(call(fleet, "/list_language_models")["models"])
    assert [call(fleet, "/get_worker_address", model=name)["address"] for name in ("small", "no")] == [
        fleet.gateway.url,
        "",
    ]
    assert http.get(f"{fleet.gateway.url}/test_connection").json() == "success"
    assert call(fleet, "/worker_get_status")["queue_length"] == 0
    assert call(fleet, "/model_details", model="small") == {"context_length": 2048}


def test_frames_hold_all_the_text_so_far_and_echo_by_default(fleet):
    prompt = "«" + "word " * 40 + "stop here»"
    streamed = frames(fleet, model="parrot", prompt=prompt, stop="stop", top_k=-1, stop_token_ids=None)
    texts = [frame["text"] for frame in streamed]
    assert len(texts) > 2
    assert all(later.startswith(earlier) for earlier, later in itertools.pairwise(texts))
    assert (texts[-1], streamed[-1]["finish_reason"], streamed[-1]["error_code"]) == (prompt + "word " * 40, "stop", 0)
    assert call(fleet, "/worker_generate", model="parrot", prompt=prompt, stop="stop") == streamed[-1]
    last = call(fleet, "/worker_generate", model="parrot", prompt="«abc»", echo=False, stop_token_ids=[66])
    assert (last["text"], last["usage"]) == ("ab", {"prompt_tokens": 7, "completion_tokens": 3, "total_tokens": 10})
    scored = call(fleet, "/worker_generate", model="tiny", prompt="ab", logprobs=1, max_new_tokens=2, ignore_eos=True)
    assert len(scored["logprobs"]["token_logprobs"]) == 4


def test_an_error_is_a_frame_under_status_200(fleet):
    for body, code in [({"prompt": "a" * 3000}, 40303), ({"model": "no"}, 40301), ({"top_p": 7}, 40302)]:
        body = {"model": "parrot", "prompt": "a"} | body
        [frame] = frames(fleet, **body)
        assert frame["error_code"] == call(fleet, "/worker_generate", **body)["error_code"] == code


def test_llavas_and_internvls_forms_give_what_chat_gives(fleet):
    asked = {"model": "llava", "temperature": 0}
    parts = [{"type": "image_url", "image_url": {"url": IMAGE}}, {"type": "text", "text": "What?"}]
    expected = (
        fleet.openai.chat.completions.create(messages=user(parts), max_tokens=8, **asked).choices[0].message.content
    )
    prompt = "<|start|>user\n<image>What?<|end|>\n<|start|>assistant"
    assert frames(fleet, prompt=prompt, images=[PICTURE], max_new_tokens=8, **asked)[-1]["text"] == prompt + expected
    for content in ("What?", "<image>\nWhat?"):
        turns = [{"role": "user", "content": content, "image": [PICTURE]}]
        assert frames(fleet, prompt=turns, max_input_tiles=6, max_new_tokens=8, **asked)[-1]["text"] == expected


def test_the_conversation_that_it_describes_renders_as_the_models_template_does(fleet):
    conv = call(fleet, "/worker_get_conv_template", model="parrot")["conv"]
    asking, answering = conv["roles"]
    prompt = conv["system_template"].format(system_message="S")
    prompt += f"{asking}A{conv['sep']}{answering}B{conv['sep2']}{asking}C{conv['sep']}{answering}"
    turns = [
        {"role": role, "content": text}
        for role, text in zip(["system", "user", "assistant", "user"], "SABC", strict=True)
    ]
    assert call(fleet, "/tokenize", model="parrot", prompt=prompt) == call(
        fleet, "/tokenize", model="parrot", messages=turns
    )


def test_counting_embedding_and_the_api_v1_routes(fleet):
    assert call(fleet, "/count_token", model="tiny", prompt="abc") == {"count": 3, "error_code": 0}
    prompts = [{"model": "tiny", "prompt": "abc", "max_tokens": tokens} for tokens in (2045, 2046)]
    assert call(fleet, "/api/v1/token_check", prompts=prompts)["prompts"] == [
        {"fits": fits, "tokenCount": 3, "contextLength": 2048} for fits in (True, False)
    ]
    for messages in ("«Hi»", user("«Hi»")):
        reply = call(fleet, "/api/v1/chat/completions", model="parrot", messages=messages)
        assert reply["choices"][0]["message"]["content"] == "Hi"
    vector = call(fleet, "/v1/engines/minilm/embeddings", input="cat")["data"][0]["embedding"]
    assert call(fleet, "/worker_get_embeddings", model="minilm", input=["cat"]) == {
        "embedding": [vector],
        "token_num": 3,
    }


def test_localais_routes_answer(fleet):
    assert [http.get(fleet.gateway.url + route).status_code for route in ("/healthz", "/readyz", "/models")] == [
        200
    ] * 3
    assert (
        call(fleet, "/chat/completions", model="parrot", messages=user("«a»"))["choices"][0]["message"]["content"]
        == "a"
    )
    assert call(fleet, "/completions", model="small", prompt="a")["model"] == "small"
    assert len(call(fleet, "/embeddings", model="minilm", input="a")["data"]) == 1
    assert call(fleet, "/v1/tokenize", model="tiny", content="ab") == {
        "tokens": [64, 65],
        "count": 2,
        "max_model_len": 2048,
    }


def test_tokens_are_counted_while_every_slot_is_taken_and_one_model_need_not_be_named(stack, tiny):
    stack.redis()
    stack.worker(tiny, Quirks(0.02), max_batch=1)
    gateway = stack.gateway()
    stream = Stream(gateway, story(tokens=2000)).started()
    assert http.post(f"{gateway.url}/count_token", json={"prompt": "abc"}).json()["count"] == 3
    assert not stream.is_complete


def settings_of(line):
    command, *words = shlex.split(line)
    settings, arguments = read(command, words)
    return settings.model_dump(exclude_unset=True) | ({"model": arguments.model} if "model" in arguments else {})


@pytest.mark.parametrize(
    ("line", "expected", "needless"),
    [
        (
            "worker --host 0.0.0.0 --controller http://c:1 --port 40000 --worker http://w:2 "
            "--model-path liuhaotian/llava-v1.5-7b --load-8bit",
            {"model": "liuhaotian/llava-v1.5-7b", "name": "llava-v1.5-7b", "quantize": "int8"},
            4,
        ),
        (
            "worker --model-name vl --model-path=models/vl/ --device auto --limit-model-concurrency 3 --multi-modal",
            {"model": "models/vl/", "name": "vl", "device": "auto", "max_batch": 3},
            1,
        ),
        (
            "worker --model-path glm --model-names a,b,c --num-gpus 4 --max-gpu-memory 15GiB --gpus 0,1,2,3 "
            "--debug True",
            {"model": "glm", "name": "a", "aliases": ["b", "c"], "num_gpus": 4, "max_gpu_memory": 15 * 2**30}
            | {"gpus": list("0123"), "log_level": "debug"},
            0,
        ),
        (
            "worker m --conv-template vicuna_v1.1 --gptq-wbits 4 --seed 1 --no-register --cpu-offloading",
            {"model": "m", "chat_template": "vicuna_v1.1", "cpu_offloading": True},
            3,
        ),
        (
            """api --port 8 --controller-address http://c --api-keys a,b --allow-credentials """
            """--allowed-origins '["x","y"]'""",
            {"port": 8, "api_keys": ["a", "b"], "cors_credentials": True, "cors_origins": ["x", "y"]},
            1,
        ),
    ],
)
def test_a_flag_takes_effect_or_draws_one_line(capsys, line, expected, needless):
    assert settings_of(line) == expected
    assert [" is not needed: " in note for note in capsys.readouterr().err.splitlines()] == [True] * needless


@pytest.mark.parametrize(
    ("line", "words"),
    [
        ("worker m --model-base b", "--lora NAME=PATH"),
        ("worker m --awq-ckpt x", "checkpoint's folder"),
        ("worker m --conv-template koala", "--chat-template"),
        ("worker m --device mps", "auto, cpu, cuda"),
        ("api --ssl", "SSL_KEYFILE"),
        ("api --allowed-origins *", "not a JSON list"),
    ],
)
def test_a_flag_that_cannot_take_effect_is_refused_with_its_replacement(line, words):
    with pytest.raises(FatalError, match=words):
        settings_of(line)


def test_a_worker_starts_from_fastchats_command_line_whose_flags_are_not_in_the_help(stack, tiny):
    stack.redis()
    worker = stack.baton(
        "worker", "--model-path", str(tiny), "--port", "21002", "--device", "cpu", redis_url=stack.redis_url
    )
    stack.wait_until_ready(worker)
    shown = stack.baton("worker", "--help")
    assert shown.wait() == 0
    assert ("--max-batch" in shown.log, "--model-path" in shown.log) == (True, False)

"""Other people's programs against a running fleet. `make clients` installs them, each apart, and runs this."""

import json
from pathlib import Path

import pytest

from bench.harness.stack import Stack

pytestmark = [pytest.mark.clients, pytest.mark.timeout(600)]

HERE = Path(__file__).parent
CLIENTS, FASTCHAT, RETRIEVAL = (
    HERE.parent.parent / ".venv" / name / "bin" for name in ("clients", "fastchat", "retrieval")
)
NO_TELEMETRY = {
    **dict.fromkeys(
        ["HF_HUB_OFFLINE", "HF_HUB_DISABLE_TELEMETRY", "DO_NOT_TRACK", "OPENAI_AGENTS_DISABLE_TRACING"], "1"
    ),
    **dict.fromkeys(["LANGSMITH_TRACING", "GRADIO_ANALYTICS_ENABLED"], "false"),
    "WANDB_MODE": "disabled",
}
QUESTIONS = [
    ("The capital of France is", ["Paris", "a fish", "Rome"]),
    ("Two and two make", ["five", "four", "twenty"]),
    ("Ice is frozen", ["stone", "air", "water"]),
    ("The opposite of hot is", ["red", "warm", "cold"]),
    ("A week has", ["seven days", "ten days", "a lid"]),
    ("The largest planet is", ["Mars", "Jupiter", "the Moon"]),
]


@pytest.fixture(scope="module")
def url(tmp_path_factory, smol, minilm):
    with Stack(tmp_path_factory.mktemp("clients")) as stack:
        stack.redis()
        stack.worker(smol, name="smol", threads=2, worker_ttl=30)
        stack.worker(minilm, name="minilm", worker_ttl=30)
        yield stack.gateway().url


def run(stack, *command):
    process = stack.run(list(map(str, command)), NO_TELEMETRY)
    assert process.wait(500) == 0, process.log[-4000:]
    return process.log


@pytest.mark.parametrize("program", ["use_langchain", "use_agents"])
def test_a_framework_gets_its_answers(stack, url, program):
    run(stack, CLIENTS / "python", HERE / "programs" / f"{program}.py", f"{url}/v1")


def test_the_hubs_client_has_its_schemas_enforced(stack, url):
    # Offline, it refuses even loopback. So the gateway is named as the hub, and nothing can go elsewhere.
    online = ["env", "HF_HUB_OFFLINE=0", f"HF_ENDPOINT={url}"]
    run(stack, *online, RETRIEVAL / "python", HERE / "programs" / "use_hub.py", url)


def test_the_jdks_client_gets_a_whole_reply_and_a_stream(stack, url):
    messages = [{"role": "user", "content": "What is the capital of France?"}]
    body = {"model": "smol", "messages": messages, "temperature": 0, "max_tokens": 20}
    bodies = map(json.dumps, [body, body | {"stream": True}])
    printed = run(stack, "java", HERE / "programs" / "UseJdk.java", f"{url}/v1/chat/completions", *bodies)
    whole, *events, last = (
        line.removeprefix("data: ") for line in printed.splitlines() if line.startswith(("{", "data:"))
    )
    answer = json.loads(whole)["choices"][0]["message"]["content"]
    assert "Paris" in answer
    assert "".join(json.loads(event)["choices"][0]["delta"].get("content") or "" for event in events) == answer
    assert last == "[DONE]"


def test_lm_eval_gives_the_scores_of_its_own_back_end(stack, url, smol, tmp_path):
    rows = [{"text": text, "choices": choices, "label": n % 3} for n, (text, choices) in enumerate(QUESTIONS)]
    (tmp_path / "rows.jsonl").write_text("".join(json.dumps(row) + "\n" for row in rows))
    task = {"task": "local", "dataset_path": "json", "dataset_kwargs": {"data_files": {"test": "rows.jsonl"}}}
    task |= {"test_split": "test", "output_type": "multiple_choice", "metric_list": [{"metric": "acc"}]}
    task |= {"doc_to_text": "text", "doc_to_choice": "choices", "doc_to_target": "label"}
    (tmp_path / "local.yaml").write_text(json.dumps(task))

    def evaluate(model, arguments):
        options = [
            "--tasks",
            "local",
            "--include_path",
            ".",
            "--log_samples",
            "--output_path",
            model,
            "--device",
            "cpu",
        ]
        run(stack, CLIENTS / "lm_eval", "--model", model, "--model_args", arguments, *options)
        samples = [json.loads(line) for line in next(tmp_path.glob(f"{model}/**/samples*")).read_text().splitlines()]
        return [one["acc"] for one in samples], [float(pair[0]) for one in samples for pair in one["filtered_resps"]]

    ours = evaluate("local-completions", f"model=smol,tokenizer={smol},base_url={url}/v1/completions")
    theirs = evaluate("hf", f"pretrained={smol},dtype=float32")
    assert ours[0] == theirs[0]
    assert ours[1] == pytest.approx(theirs[1], abs=1e-3)


def test_guidellm_completes_every_request(stack, url, smol, tmp_path):
    options = {
        "backend": f"openai_http,target={url},model=smol",
        "tokenizer": f"huggingface_auto,model={smol}",
        "profile": "concurrent,streams=4",
        "constraint": "max_requests,count=12",
        "data": "synthetic_text,prompt_tokens=32,output_tokens=16",
        "output": "json,path=report.json",
    }
    run(stack, CLIENTS / "guidellm", "run", *(f"--{name}=kind={value}" for name, value in options.items()))
    [requests] = [one["requests"] for one in json.loads((tmp_path / "report.json").read_text())["benchmarks"]]
    assert (len(requests["successful"]), requests["errored"]) == (12, [])
    assert {request["output_tokens"] for request in requests["successful"]} == {16}


def test_fastchats_test_message_and_web_ui_get_answers(stack, url):
    options = ["--controller-address", url, "--model-name", "smol", "--message", "What is the capital of France?"]
    assert "Paris" in run(stack, FASTCHAT / "python", "-m", "fastchat.serve.test_message", *options)
    run(stack, FASTCHAT / "python", HERE / "programs" / "use_web_ui.py", url)

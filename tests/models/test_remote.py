"""`--engine-url`, against a stand-in that speaks as vLLM and SGLang do. `bench.models` tries a real vLLM."""

import json
import threading
import time
from contextlib import suppress
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

import pytest

from bench.harness.processes import wait_until
from shared.errors import FatalError, RequestError
from shared.jobs import Sampling
from tests.client import Stream, post, story
from tests.models.support import job_of, load, run_jobs

CONTEXT = 200


class StandIn(ThreadingHTTPServer):
    """Its model counts on from the prompt's last token, through the alphabet."""

    def __init__(self, owner):
        super().__init__(("127.0.0.1", 0), Handler)
        self.owner, self.bodies, self.streams, self.is_well = owner, [], 0, True
        self.url = f"http://127.0.0.1:{self.server_port}/v1"
        threading.Thread(target=self.serve_forever, daemon=True).start()

    def __exit__(self, *_):
        self.shutdown()
        self.server_close()


class Handler(BaseHTTPRequestHandler):
    def do_GET(self):
        self.answer(401 if self.headers["authorization"] != "Bearer key" else 200 if self.server.is_well else 503)
        card = {"id": "their-name", "owned_by": self.server.owner, "max_model_len": CONTEXT}
        self.wfile.write(json.dumps({"data": [card]}).encode())

    def do_POST(self):
        body = json.loads(self.rfile.read(int(self.headers["content-length"])))
        self.server.bodies.append(body)
        prompt, options = body.get("prompt") or body["input_ids"], body.get("sampling_params", body)
        count, ids = options.get("max_tokens") or options["max_new_tokens"], []
        self.answer(400 if options["top_k"] == 13 or len(prompt) + count > CONTEXT else 200)
        self.server.streams += 1
        with suppress(OSError):
            while len(ids) < count and options["top_k"] != 13:
                ids.append(64 + ((prompt + ids)[-1] - 63) % 26)
                top = {f"token_id:{ids[-1]}": -0.5, "token_id:7": -1.5}
                logprobs = {"token_logprobs": [-0.5], "top_logprobs": [top]} if body.get("logprobs") else None
                event = {"choices": [{"text": "x", "token_ids": ids[-1:], "logprobs": logprobs}]}
                if self.path == "/generate":
                    event = {"output_ids": ids, "meta_info": {"completion_tokens": len(ids)}}
                self.wfile.write(f"data: {json.dumps(event)}\n\n".encode())
                time.sleep(0.01)
            self.wfile.write(b"data: [DONE]\n\n")
        self.server.streams -= 1

    def answer(self, status):
        self.send_response(status)
        self.end_headers()

    def log_message(self, *_):
        pass


@pytest.mark.parametrize("owner", ["vllm", "sglang"])
def test_a_stream_survives_its_worker_and_a_sick_server_takes_its_worker_out(stack, tiny, owner):
    with StandIn(owner) as server:
        stack.redis()
        settings = {"engine_url": server.url, "engine_api_key": "key", "hang_timeout": 1}
        first, gateway = stack.worker(tiny, **settings), stack.gateway()
        stream = Stream(gateway, story("z", 130)).started()
        first.kill()
        second = stack.worker(tiny, **settings)
        assert stream.outcome == ([("abcdefghijklmnopqrstuvwxyz" * 5, "length")], 1, 130)
        assert "taking over" in second.log

        assert post(gateway, story("z", 2)).is_success
        wait_until(lambda: server.streams == 0, 1, "the server to be told that a reply has ended")
        assert "status 400" in post(gateway, story("z", 2, top_k=13)).json()["error"]["message"]
        assert post(gateway, story("z", 1000)).json()["choices"][0]["finish_reason"] == "length"
        server.is_well = False
        assert second.wait() == 1
        assert "has stopped answering" in second.log


def test_sampling_is_passed_on_and_what_a_server_cannot_do_is_refused(tiny):
    job = job_of(prompts=["z"], max_tokens=2, logprobs=1, sampling=Sampling(top_p=0.5, logit_bias={5: 1.0}))
    with StandIn("vllm") as server:
        with pytest.raises(FatalError, match="wants an API key"):
            load(tiny, engine_url=server.url)
        model = load(tiny, engine_url=server.url, engine_api_key="key", max_model_len=None)
        [reply] = run_jobs(model, job)
        with pytest.raises(RequestError, match="no log-probabilities of the prompt"):
            run_jobs(model, job_of(prompts=["z"], logprobs=1, echo=True))
        model.engine.close()
    assert [(score.token.piece, score.token.logprob, len(score.top)) for score in reply.scores] == [
        (b"a", -0.5, 1),
        (b"b", -0.5, 1),
    ]
    expected = {
        "model": "their-name",
        "temperature": 1,
        "top_p": 0.5,
        "top_k": -1,
        "logit_bias": {"5": 1},
        "ignore_eos": True,
    }
    assert server.bodies[0].items() >= expected.items()
    with StandIn("ollama") as server, pytest.raises(FatalError, match="neither vLLM nor SGLang"):
        load(tiny, engine_url=server.url, engine_api_key="key")

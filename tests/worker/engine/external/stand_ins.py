"""Stand-ins for vLLM 0.32 and SGLang 1.0. They refuse what those refuse, and report each error as those do."""

import json
import random
import threading
import time
from contextlib import suppress
from dataclasses import dataclass
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from itertools import cycle, islice
from string import ascii_lowercase

# The tiny model's tokens for printable ASCII are in order, from "!".
FIRST, LOWER_A, UPPER_A = ord("!"), ord("a") - ord("!"), ord("A") - ord("!")
SGLANG_PARAMS = set(
    "max_new_tokens temperature top_p top_k min_p frequency_penalty presence_penalty repetition_penalty ignore_eos "
    "logit_bias sampling_seed stop stop_token_ids stream_interval".split()
)


def letters(count):
    return "".join(islice(cycle(ascii_lowercase), count))


@dataclass
class Fault:
    """Strikes `times` requests, once their sequence is `at` tokens long. Without a status, the connection drops."""

    status: int | None
    at: int = 0
    times: float = float("inf")


class StandIn(ThreadingHTTPServer):
    """Its model counts on from the prompt's last token, through the alphabet."""

    request_queue_size = 128

    def __init__(self, owner, *, port=0, context=200, pool=None, page_size=1, pause=0.01, **switches):
        super().__init__(("127.0.0.1", port), Sglang if owner == "sglang" else Vllm)
        self.owner, self.pause = owner, pause
        self.context, self.pool, self.page_size = context, pool or 10 * context, page_size
        self.speculates = self.is_incremental = self.is_deterministic = self.is_random = self.is_stuck = False
        self.is_well, self.key, self.end_token = True, "key", None
        assert switches.keys() <= vars(self).keys()
        vars(self).update(switches)
        # By the first character of the prompts that they strike. "" strikes them all, and "!" the canary.
        self.faults = {}
        self.bodies, self.streams, self.checks, self.lock = [], 0, 0, threading.Lock()
        self.url = f"http://127.0.0.1:{self.server_port}/v1"
        threading.Thread(target=self.serve_forever, args=(0.02,), daemon=True).start()

    def __exit__(self, *_):
        self.is_stuck = False
        self.shutdown()
        self.server_close()

    @property
    def options(self):
        return [body.get("sampling_params", body) for body in self.bodies]

    def requests_for(self, character):
        return sum(prompt_of(body)[0] == ord(character) - FIRST for body in self.bodies)


def serve_until_killed(owner, options):
    print("Listening at", StandIn(owner, **options).url, flush=True)
    threading.Event().wait()


def prompt_of(body):
    return body.get("prompt") or body["input_ids"]


class Handler(BaseHTTPRequestHandler):
    protocol_version = "HTTP/1.1"

    def handle(self):
        with suppress(OSError):  # A client that has had enough hangs up.
            self.handle_one_request()

    def do_GET(self):
        if self.path == "/health":
            self.server.checks += 1
            self.answer(self.health(), None)
        elif self.is_authorised():
            found = self.pages().get(self.path)
            self.answer(200 if found else 404, found or {"detail": "Not Found"})

    def do_POST(self):
        body = json.loads(self.rfile.read(int(self.headers["content-length"])))
        if not self.is_authorised():
            return
        with self.server.lock:
            self.server.bodies.append(body)
            self.server.streams += 1
        try:
            self.generate(body, prompt_of(body))
        finally:
            with self.server.lock:
                self.server.streams -= 1

    def health(self):
        return 200 if self.server.is_well else 503

    def pages(self):
        card = {"id": "their-name", "owned_by": self.server.owner, "max_model_len": self.server.context}
        return {"/v1/models": {"data": [card]}}

    def is_authorised(self):
        if not (is_authorised := self.headers["authorization"] == f"Bearer {self.server.key}"):
            self.answer(401, {"error": "Unauthorized"})
        return is_authorised

    def fault_at(self, sequence):
        for start, fault in self.server.faults.copy().items():
            if start in ("", chr(sequence[0] + FIRST)) and len(sequence) >= fault.at and fault.times > 0:
                fault.times -= 1
                if fault.status is None:
                    raise ConnectionAbortedError
                return fault
        return None

    def next_token(self, sequence):
        time.sleep(self.server.pause)
        while self.server.is_stuck:
            time.sleep(0.01)
        last = sequence[-1]
        return LOWER_A + (last - (UPPER_A if UPPER_A <= last < UPPER_A + 26 else LOWER_A) + 1) % 26

    def answer(self, status, body):
        content = b"" if body is None else json.dumps(body).encode()
        self.start(status, "content-length", len(content))
        self.wfile.write(content)

    def start(self, status, header="transfer-encoding", value="chunked"):
        self.send_response(status)
        self.send_header(header, str(value))
        self.send_header("connection", "close")
        self.end_headers()

    def event(self, event):
        data = f"data: {event if isinstance(event, str) else json.dumps(event)}\n\n".encode()
        self.wfile.write(b"%x\r\n%b\r\n" % (len(data), data))

    def end(self, event=None):
        if event:
            self.event(event)
        self.event("[DONE]")
        self.wfile.write(b"0\r\n\r\n")

    def log_message(self, *_):
        pass


class Vllm(Handler):
    def generate(self, body, prompt):
        if message := self.refusal(body, prompt):
            return self.answer(400, self.error(400, message))
        if fault := self.fault_at(prompt):
            return self.answer(fault.status, self.error(fault.status, "A scripted fault."))
        if not body.get("stream"):
            return self.answer(200, {"choices": [{"text": "x"}]})
        self.start(200)
        sequence = list(prompt)
        for _ in range(body["max_tokens"]):
            if fault := self.fault_at(sequence):
                return self.end(self.error(fault.status, "A scripted fault."))
            sequence.append(self.next_token(sequence))
            top = {f"token_id:{sequence[-1]}": -0.5, "token_id:7": -1.5}
            logprobs = {"token_logprobs": [-0.5], "top_logprobs": [top]} if body.get("logprobs") else None
            self.event({"choices": [{"text": "x", "token_ids": sequence[-1:], "logprobs": logprobs}]})
        return self.end()

    def refusal(self, body, prompt):
        has_min_p = body.get("min_p", 0) > 1e-5 and body["temperature"] > 0
        if self.server.speculates and (has_min_p or body.get("logit_bias")):
            return "The min_p and logit_bias sampling parameters are not yet supported with speculative decoding."
        if body["max_tokens"] < 1 or len(prompt) + body["max_tokens"] > self.server.context:
            return "max_tokens does not fit the context."
        return None if 0 < body.get("top_p", 1) <= 1 and body.get("top_k", 0) >= -1 else "top_p or top_k is invalid."

    def error(self, status, message):
        return {"error": {"message": message, "type": "Error", "param": None, "code": status}}


class Sglang(Handler):
    def health(self):
        if self.server.is_well:
            time.sleep(1)
        return super().health()

    def pages(self):
        server = self.server
        info = {
            "max_total_num_tokens": server.pool,
            "max_req_input_len": min(server.context, server.pool) - 6,
            "page_size": server.page_size,
            "enable_deterministic_inference": server.is_deterministic,
            "incremental_streaming_output": server.is_incremental,
        }
        return super().pages() | {"/server_info": info}

    def generate(self, body, prompt):
        server, params = self.server, body["sampling_params"]
        if unknown := params.keys() - SGLANG_PARAMS:
            return self.answer(400, {"error": f"unknown field `{unknown.pop()}`"})
        self.start(200)  # Whatever else is wrong comes as an event.
        if message := self.refusal(params, prompt):
            return self.end({"error": {"message": message, "type": "invalid_request_error", "code": 400}})
        pages = -(-len(prompt) // server.page_size) + 1
        count, ids, sent = min(params["max_new_tokens"], server.pool - pages * server.page_size - 1), [], 0
        while len(ids) < count:
            if fault := self.fault_at(prompt + ids):
                reason = {"type": "abort", "message": "A scripted fault.", "status_code": fault.status}
                return self.end(self.progress([*ids, 0], sent, reason))
            ids.append(self.draw(params, prompt, ids))
            if ids[-1] == server.end_token and not params["ignore_eos"]:
                return self.end(self.progress(ids, sent, {"type": "stop", "matched": ids[-1]}))
            if len(ids) % 3 and len(ids) < count:  # An event may bring several tokens.
                self.event(self.progress(ids, sent, None))
                sent = len(ids)
        return self.end(self.progress(ids, sent, {"type": "length", "length": count}))

    def refusal(self, params, prompt):
        longest = min(self.server.context, self.server.pool)
        if len(prompt) > longest - 6 or len(prompt) + params["max_new_tokens"] > longest:
            return "The request is longer than the context or the pool."
        if not 0 < params["repetition_penalty"] <= 2:
            return "repetition_penalty must be in (0, 2]."
        return None if 0 < params["top_p"] <= 1 and params["top_k"] != 0 else "top_p or top_k is invalid."

    def draw(self, params, prompt, ids):
        token = self.next_token(prompt + ids)
        if self.server.is_random:
            seed = params.get("sampling_seed", 42 if self.server.is_deterministic else random.random())
            return LOWER_A + random.Random(f"{seed} {len(prompt + ids)}").randrange(26)
        # Penalties count only this request's own output.
        is_penalised = params["frequency_penalty"] or params["presence_penalty"] or params["repetition_penalty"] != 1
        return token - LOWER_A + UPPER_A if is_penalised and token in ids else token

    def progress(self, ids, sent, reason):
        meta = {"completion_tokens": len(ids), "finish_reason": reason}
        return {"output_ids": ids[sent:] if self.server.is_incremental else ids, "meta_info": meta}

"""Plain HTTP, for the tests that look at statuses, headers and raw events."""

import json
import threading
import time

import httpx

from bench.harness.processes import wait_until

http = httpx.Client(timeout=60, limits=httpx.Limits(max_connections=None, max_keepalive_connections=0))


def story(prompt="Once", tokens=60, **fields):
    """A sampled request for the tiny model, which is the same each time that it is run."""
    return {"model": "tiny", "prompt": prompt, "max_tokens": tokens, "seed": 1, "ignore_eos": True} | fields


def route_of(body):
    routes = {"messages": "chat/completions", "input": "embeddings", "query": "rerank"}
    return next((route for field, route in routes.items() if field in body), "completions")


def post(gateway, body, headers=None):
    return http.post(f"{gateway.url}/v1/{route_of(body)}", json=body, headers=headers)


def text_of(choice):
    return choice["text"] if "text" in choice else choice.get("message", choice.get("delta")).get("content", "")


def outcome(reply):
    """All that must not depend on which workers made a reply."""
    choices = [(text_of(choice), choice["finish_reason"]) for choice in reply["choices"]]
    return choices, reply["usage"]["prompt_tokens"], reply["usage"]["completion_tokens"]


class Stream:
    """Reads a streamed reply on a thread of its own."""

    def __init__(self, gateway, body, headers=None, *, leave_after=None):
        self.events, self.times, self.ids, self.lines = [], [], [], []
        self.response = self.refusal = None
        self.is_complete = False
        self._leave_after = leave_after
        route = route_of(body)
        body = {"stream": True, "stream_options": {"include_usage": True}} | body
        self._thread = threading.Thread(
            target=self._read, args=(f"{gateway.url}/v1/{route}", body, headers), daemon=True
        )
        self._thread.start()

    def _read(self, url, body, headers):
        try:
            with http.stream("POST", url, json=body, headers=headers) as self.response:
                if self.response.is_error:
                    self.refusal = json.loads(self.response.read())["error"]
                    return
                event_id = None
                for line in self.response.iter_lines():
                    self.lines.append(line)
                    self.is_complete |= line == "data: [DONE]"
                    if line.startswith("id: "):
                        event_id = line[4:]
                    elif line.startswith("data: {"):
                        self.times.append(time.monotonic())
                        self.ids.append(event_id)
                        self.events.append(json.loads(line[6:]))
                        if len(self.events) == self._leave_after:
                            return
        except httpx.TransportError:
            pass

    def started(self, events=3):
        wait_until(lambda: len(self.events) >= events or not self._thread.is_alive(), what="a stream to start")
        assert len(self.events) >= events, self.refusal or self.events
        assert not self.is_complete, "the reply ended before the test could disturb it"
        return self

    def finished(self):
        self._thread.join(60)
        assert not self._thread.is_alive(), "the stream hangs"
        return self

    @property
    def job_id(self):
        return self.response.headers["x-request-id"]

    @property
    def error(self):
        self.finished()
        return self.refusal or (self.events[-1].get("error") if self.events else None)

    @property
    def longest_pause(self):
        return max(later - earlier for earlier, later in zip(self.times, self.times[1:], strict=False))

    @property
    def outcome(self):
        assert self.error is None, self.error
        assert self.is_complete
        return joined(self.events)


def joined(events):
    texts, reasons = {}, {}
    for choice in (choice for event in events for choice in event["choices"]):
        assert choice["index"] not in reasons, "nothing may follow a choice's end"
        texts[choice["index"]] = texts.get(choice["index"], "") + text_of(choice)
        if choice["finish_reason"]:
            reasons[choice["index"]] = choice["finish_reason"]
    choices = [{"text": texts[index], "finish_reason": reasons.get(index)} for index in sorted(texts)]
    return outcome({"choices": choices, "usage": events[-1]["usage"]})

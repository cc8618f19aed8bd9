import json

from tests.api.dialects.samples import IMAGE, TRIP, user
from tests.client import http

PICTURE = IMAGE.partition(",")[2]
TOOLS = [{"type": "function", "function": {"name": "book", "description": "Books a trip.", "parameters": TRIP}}]
DURATIONS = ("total_duration", "load_duration", "prompt_eval_duration", "eval_duration")
# A small request for each route that runs a job.
JOBS = {
    "chat": {"model": "tiny", "messages": user("Hi"), "options": {"num_predict": 1}},
    "generate": {"model": "tiny", "prompt": "Hi", "options": {"num_predict": 1}},
    "embed": {"model": "minilm", "input": "Hi"},
    "embeddings": {"model": "minilm", "prompt": "Hi"},
}


def send(gateway, route, body, headers=None):
    return http.post(f"{gateway.url}/api/{route}", json=body, headers=headers)


def whole(gateway, route, **body):
    response = send(gateway, route, {"stream": False} | body)
    assert response.status_code == 200, response.text
    return response.json()


def lines(gateway, route, **body):
    """As the strictest client reads a stream: every line must be JSON."""
    response = send(gateway, route, body)
    assert (response.status_code, response.headers["content-type"]) == (200, "application/x-ndjson"), response.text
    assert response.text.endswith("\n")
    return [json.loads(line) for line in response.text.splitlines()]


def refused(gateway, route, status=400, **body):
    response = send(gateway, route, body)
    assert (response.status_code, list(response.json())) == (status, ["error"]), response.text
    return response.json()["error"]


def get(gateway, route, headers=None):
    return http.get(f"{gateway.url}/api/{route}", headers=headers).raise_for_status().json()


def by_name(gateway, route, headers=None):
    return {model["model"]: model for model in get(gateway, route, headers)["models"]}


def text_of(line):
    return line["message"]["content"] if "message" in line else line["response"]

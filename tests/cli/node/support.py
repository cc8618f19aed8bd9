import json
import threading
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from itertools import count

from bench.harness.processes import wait_until
from tests.client import Stream, http, story

QUICK = {"dtype": "float32", "threads": 1, "compile": False, "speculate": False}


def node(team, **settings):
    """Its workers pause at each step, so that a long reply can be caught in the middle."""
    settings = QUICK | {"compile": True, "step_seconds": 0.002} | settings
    process = team.stack.baton("node", redis_url=team.stack.redis_url, **settings)
    process.wait_for_log("Joined as")
    return process


def states(team):
    return {
        state["name"]: state
        for state in json.loads(team.command("models", "list", json=True).partition("\nWarning")[0])
    }


def ready(team, name="tiny"):
    return [worker for worker in team.stack.status(name).workers if worker.state == "ready"]


def listed(gateway, headers=None):
    return [model["id"] for model in http.get(f"{gateway.url}/v1/models", headers=headers).json()["data"]]


def settled(gateway, name, headers=None):
    def look():
        state = http.get(f"{gateway.url}/v1/admin/models/{name}", headers=headers).json()
        return state["is_settled"] and state

    return wait_until(look, 120, f"{name} to settle")


@contextmanager
def load(gateway, body, clients=3, headers=dict):
    """Clients that stream one reply after another. Gives the list of their streams, which is whole on leaving."""
    streams, stop = [], threading.Event()

    def client():
        for _ in count():
            streams.append(stream := Stream(gateway, body, headers()))
            if stream.error or stop.is_set():
                return

    with ThreadPoolExecutor(clients) as pool:
        running = [pool.submit(client) for _ in range(clients)]
        try:
            wait_until(lambda: any(stream.events for stream in streams), 90, "the first reply")
            yield streams
        finally:
            stop.set()
    for one in running:
        one.result()


def chat(tokens=300, **fields):
    return story(None, tokens, messages=[{"role": "user", "content": "Hello"}], **fields)

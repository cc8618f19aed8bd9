"""The release's flags, settings, routes, fields, extras and examples are all still there."""

import json
import re
import tomllib

from bench.harness.release import Release
from tests.client import http
from tests.test_docs import ROOT, assert_a_dialect_an_engine_and_a_family_work

# It runs in both versions.
SURFACE = """
import argparse, json
from api.app import create_app
from api.gateway import Gateway
from cli import arguments, fastchat
from cli.main import COMMANDS
from fastapi.routing import APIRouter
from shared.settings import ChatSettings, GatewaySettings, UpSettings

found = [f"{name}={field.default}" for one in (UpSettings, ChatSettings) for name, field in one.model_fields.items()]
add_flag, add_route = argparse._ActionsContainer.add_argument, APIRouter.add_api_route

def note_flag(parser, *names, **options):
    found.extend(f"{command} {name}" for name in names)
    return add_flag(parser, *names, **options)

def note_route(router, path, *more, methods, **options):
    found.extend(f"{method} {path}" for method in methods)
    return add_route(router, path, *more, methods=methods, **options)

argparse._ActionsContainer.add_argument, APIRouter.add_api_route = note_flag, note_route
for command in COMMANDS:
    words = {"keys": ["list"], "models": ["list"], "backup": ["f"], "restore": ["f"], "worker": ["m"], "pull": ["m"]}
    words |= {"drain": ["w"]}
    arguments.parse(command, words.get(command, []))
create_app(Gateway(GatewaySettings()))
print(json.dumps(found))
"""


def fields_of(document):
    """Every field of every body and reply, by its path from the route."""

    def walk(node, path, seen):
        if isinstance(node, list):
            yield from (field for one in node for field in walk(one, path, seen))
        elif isinstance(node, dict):
            if (name := node.get("$ref", "").rpartition("/")[2]) and name not in seen:
                yield from walk(document["components"]["schemas"][name], path, {*seen, name})
            for field, schema in node.get("properties", {}).items():
                yield f"{path}.{field}"
                yield from walk(schema, f"{path}.{field}", seen)
            yield from walk([one for key, one in node.items() if key != "properties"], path, seen)

    return {field for route, methods in document["paths"].items() for field in walk(methods, route, set())}


def test_every_flag_default_route_field_and_extra_of_the_release_is_still_there(release, stack):
    stack.redis()
    processes = [tree.python(stack, SURFACE) for tree in (release, Release(ROOT))]
    assert [process.wait(60) for process in processes] == [0, 0], [process.log for process in processes]
    then, now = (set(json.loads(process.log)) for process in processes)
    then.remove("max_models=2")  # It still sets a limit, but by default as many models stay loaded as fit.
    assert "max_models=None" in now
    assert {"worker --max-batch", "worker --load-8bit", "POST /v2/rerank", "port=8000"} <= then <= now, then - now

    gateways = release.gateway(stack), stack.gateway()
    then, now = (fields_of(http.get(f"{gateway.url}/openapi.json").json()) for gateway in gateways)
    assert {"/v1/chat/completions.messages.role"} <= then <= now, then - now

    then, now = (tomllib.loads((root / "pyproject.toml").read_text())["project"] for root in (release.folder, ROOT))
    assert then["optional-dependencies"].keys() <= now["optional-dependencies"].keys()


def test_every_redis_key_and_field_that_the_release_documented_still_is(release):
    pages = [(root / "docs" / "redis.md").read_text() for root in (release.folder, ROOT)]
    then, now = (set(re.findall(r"`(baton:[^`]+|[a-z_]+)`", page)) for page in pages)
    assert {"baton:{M}:jobs", "lease"} <= then <= now, then - now


def test_the_examples_of_the_release_work_as_written(release, stack, tiny):
    assert_a_dialect_an_engine_and_a_family_work((release.folder / "docs" / "contributing.md").read_text(), stack, tiny)

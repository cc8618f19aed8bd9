"""The OpenAPI document describes all that a request can hold."""

import inspect
import json
import re

import jsonschema
import pytest
from fastapi.openapi.models import OpenAPI
from fastapi.routing import iter_route_contexts

from api.app import create_app
from api.gateway import Gateway
from api.reference.declare import body_of
from api.reference.examples import Served, with_examples
from shared.settings import GatewaySettings


@pytest.fixture(scope="module")
def app():
    return create_app(Gateway(GatewaySettings()))


@pytest.fixture(scope="module")
def document(app):
    return with_examples(app.openapi(), Served())


def operations_of(document):
    return {f"{method.upper()} {path}": one for path, own in document["paths"].items() for method, one in own.items()}


def fields_under(node, document, seen):
    """Each as its object's name and its own, with its schema."""
    if isinstance(node, list):
        for one in node:
            yield from fields_under(one, document, seen)
    elif isinstance(node, dict):
        if (name := node.get("$ref", "").rpartition("/")[2]) and name not in seen:
            seen.add(name)
            schema = document["components"]["schemas"][name]
            yield from ((f"{schema['title']}.{field}", one) for field, one in schema.get("properties", {}).items())
            yield from fields_under(schema, document, seen)
        yield from fields_under(list(node.values()), document, seen)


@pytest.fixture(scope="module")
def request_fields(document):
    bodies = [one.get("requestBody") for one in operations_of(document).values()]
    return list(fields_under(bodies, document, set()))


def test_every_field_of_every_request_is_described(request_fields):
    deep = {"ImageUrl.detail", "ToolResult.is_error", "InputImage.image_url", "OllamaOptions.top_k", "NewFile.purpose"}
    assert deep | {"ChatRequest.user", "KeyFields.priority"} <= dict(request_fields).keys()
    assert [name for name, schema in request_fields if not schema.get("description")] == []


def test_a_field_has_its_own_description_or_else_its_parents_and_names_its_other_spellings(request_fields):
    described = {name: schema["description"] for name, schema in request_fields}
    assert described["CompletionRequest.temperature"] == described["ChatRequest.temperature"]
    assert "or 16" in described["CompletionRequest.max_tokens"]
    assert "or 16" not in described["ChatRequest.max_tokens"]
    assert described["ChatRequest.repeat_last_n"].endswith("It may also be called `repetition_penalty_range`.")


def test_a_field_is_listed_as_unsupported_only_where_it_is(document):
    chat, completion = (document["components"]["schemas"][name] for name in ("ChatRequest", "CompletionRequest"))
    assert ("echo" in chat["x-unsupported"], "echo" in completion["x-unsupported"]) == (True, False)


def test_every_route_has_a_title_of_its_own_a_section_and_described_parameters(app, document):
    tags, operations = {tag["name"] for tag in document["tags"]}, operations_of(document)
    assert {tag for one in operations.values() for tag in one["tags"]} == tags
    for route, one in operations.items():
        # Without a docstring it has no description, and FastAPI makes a title of its function's name.
        assert ("description" in one, len(one["tags"])) == (True, 1), route
        parameters = one.get("parameters", [])
        assert [given["name"] for given in parameters if not given.get("description")] == [], route
        assert {given["name"] for given in parameters if given["in"] == "path"} == set(re.findall(r"\{(\w+)", route))


def test_a_route_that_reads_a_body_declares_it(app):
    reads = re.compile(r"\b(read_json|read_form|read|_fields|card_of|change)\((name, )?request\b")
    routes = [route for route in iter_route_contexts(app.routes) if route.include_in_schema]
    readers = [route for route in routes if reads.search(inspect.getsource(route.endpoint))]
    assert {"/v1/files", "/api/pull", "/model_details"} <= {route.path for route in readers}
    assert [
        route.path for route in readers if not (body_of(route.endpoint) or route.endpoint.__name__ == "generate")
    ] == []


def test_every_body_has_an_example_that_fits_its_schema(document):
    for route, operation in operations_of(document).items():
        for content in operation.get("requestBody", {}).get("content", {}).values():
            assert content.get("examples"), route
            for example in content["examples"].values():
                body = example["value"] | dict.fromkeys(example.get("x-files", {}), "")
                body |= {"image": [""]} if "image" in body else {}
                jsonschema.validate(body, content["schema"] | {"components": document["components"]})


def test_it_is_valid_openapi_and_has_every_schema_that_it_names(document):
    OpenAPI.model_validate(document)
    named = set(re.findall(r'#/components/schemas/([^"]+)', json.dumps(document)))
    assert named == document["components"]["schemas"].keys()


def test_a_model_that_was_never_loaded_is_tried_only_for_text_and_only_if_no_other_fits(app):
    def example(path, cards):
        body = with_examples(app.openapi(), Served(cards))["paths"][path]["post"]["requestBody"]
        first, *_ = body["content"]["application/json"]["examples"].values()
        return first["value"]["model"], "description" in first

    assert example("/v1/completions", {"new": {}}) == ("new", True)
    assert example("/v1/completions", {"new": {}, "old": {"task": "generate"}}) == ("old", False)
    assert example("/v1/embeddings", {"new": {}}) == ("MODEL", True)

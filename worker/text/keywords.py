"""Finds the keywords of a JSON schema that llguidance cannot enforce, by asking it about each alone."""

import json
from functools import lru_cache
from typing import Any

from llguidance import LLMatcher

from worker.text.schemas import followed

_WITH_SCHEMAS = {"items", "additionalProperties", "additionalItems", "prefixItems", "anyOf", "oneOf", "allOf"}
_WITH_NAMED_SCHEMAS = {"properties", "patternProperties", "$defs", "definitions"}
_HARMLESS = {"description", "title", "default", "examples", "enum", "const", "$schema", "$id"}
# The type that a keyword has to stand beside, or it would not be looked at.
_TYPES = {"pattern": "string", "format": "string", "patternProperties": "object", "multipleOf": "number"}
# This runs in the worker's own process, where a larger keyword is not safe to try. It counts as not enforceable.
_MAX_BYTES = 8192


def enforceable(root: dict[str, Any]) -> tuple[dict[str, Any], list[str]]:
    """The schema without those keywords; and each of them, with where it stood."""
    dropped: list[str] = []

    def pruned(schema: Any, path: str) -> Any:
        if isinstance(schema, list):
            return [pruned(one, f"{path}/{number}") for number, one in enumerate(schema)]
        if not isinstance(schema, dict):
            return schema
        kept: dict[str, Any] = {}
        for keyword, value in schema.items():
            if not _is_taken(keyword, value, root):
                dropped.append(f"{keyword} at {path}")
            elif keyword in _WITH_NAMED_SCHEMAS:
                kept[keyword] = {name: pruned(one, f"{path}/{keyword}/{name}") for name, one in value.items()}
            else:
                kept[keyword] = pruned(value, f"{path}/{keyword}") if keyword in _WITH_SCHEMAS else value
        if "patternProperties" in schema.keys() - kept.keys():  # What it allowed must stay allowed.
            kept["additionalProperties"] = True
        return kept

    return pruned(root, "#"), dropped


def _is_taken(keyword: str, value: Any, root: dict[str, Any]) -> bool:
    if keyword == "$ref":
        return followed(value, root) is not None
    if keyword == "patternProperties" and isinstance(value, dict):
        return all(_compiles(json.dumps({"type": "object", keyword: {pattern: {}}})) for pattern in value)
    if keyword in _WITH_NAMED_SCHEMAS:
        return isinstance(value, dict)
    if keyword in _WITH_SCHEMAS or keyword in _HARMLESS or (keyword == "required" and isinstance(value, list)):
        return True
    return _compiles(json.dumps({keyword: value} | ({"type": _TYPES[keyword]} if keyword in _TYPES else {})))


def _compiles(schema: str) -> bool:
    return len(schema) <= _MAX_BYTES and _is_valid(schema)


@lru_cache(1024)
def _is_valid(schema: str) -> bool:
    return not LLMatcher.validate_grammar(f"start: %json {schema}")

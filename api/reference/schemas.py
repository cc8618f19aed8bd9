"""JSON Schemas in which each field is described by the docstring under it.

pydantic can read those too, but it does so as each class is defined, which would add seconds to a gateway's start.
"""

import ast
import inspect
import sys
from collections.abc import Iterator
from functools import cache
from itertools import pairwise
from typing import Any, get_origin

from pydantic import AliasChoices
from pydantic.json_schema import GenerateJsonSchema, JsonSchemaValue
from pydantic_core import core_schema

from api.dialects import dialects
from api.dialects.base import GenerationRequest

# No request declares it: `named_user` reads it from the body, whatever its type.
_USER = {
    "type": "string",
    "description": "The person behind this request. The users of one key get equal shares of work, and usage is "
    "counted by user. The header `X-OpenWebUI-User-Id` overrides it, and `safety_identifier` or `metadata.user_id` "
    "stands in for it.",
}
# The fields that only tell one kind of object from another.
_TAGS = ("type", "object")


class DescribedSchemas(GenerateJsonSchema):
    def model_schema(self, schema: core_schema.ModelSchema) -> JsonSchemaValue:
        generated, model = super().model_schema(schema), schema["cls"]
        properties = generated.get("properties", {})
        for name, field in model.model_fields.items():
            alias = field.validation_alias if self.mode == "validation" else field.serialization_alias
            first, *others = map(str, alias.choices) if isinstance(alias, AliasChoices) else [str(alias or name)]
            if first in properties:
                properties[first] = _described(properties[first], model, name, others)
        if any(model is dialect.request for dialect in dialects().values()):
            properties.setdefault("user", _USER)
            generated["x-unsupported"] = _unsupported(model)
        return generated

    def typed_dict_schema(self, schema: core_schema.TypedDictSchema) -> JsonSchemaValue:
        generated = super().typed_dict_schema(schema)
        properties = generated["properties"]
        for name in properties if "cls" in schema else ():
            properties[name] = _described(properties[name], schema["cls"], name, [])
        return generated


def _described(field: JsonSchemaValue, owner: type, name: str, aliases: list[str]) -> JsonSchemaValue:
    text = field.get("description") or docstring_of(owner, name)
    if not text and name in _TAGS and field.keys() & {"const", "enum"}:
        text = "Says which kind of object this is."
    if text and aliases:
        text += f" It may also be called {' or '.join(f'`{alias}`' for alias in aliases)}."
    return field | {"description": text} if text else field


def _unsupported(request: type[GenerationRequest]) -> list[str]:
    """The fields that get a 400, unless their value asks for nothing."""
    return sorted(request.not_honoured.keys() - request.model_fields.keys())


def docstring_of(owner: type, field: str) -> str:
    """That of the nearest class that gives the field one."""
    found = (_docstrings(one.__module__).get((one.__name__, field)) for one in _lineage(owner))
    return next(filter(None, found), "")


def _lineage(owner: Any) -> Iterator[type]:
    yield from owner.__mro__
    for base in getattr(owner, "__orig_bases__", ()):  # A TypedDict's parents are only here.
        if isinstance(parent := get_origin(base) or base, type):
            yield from _lineage(parent)


@cache
def _docstrings(module: str) -> dict[tuple[str, str], str]:
    """By class and field."""
    try:
        tree = ast.parse(inspect.getsource(sys.modules[module]))
    except (OSError, TypeError):  # It is built in, or came without its source.
        return {}
    found = {}
    for owner in (node for node in tree.body if isinstance(node, ast.ClassDef)):
        for pair in pairwise(owner.body):
            match pair:
                case ast.AnnAssign(target=ast.Name(id=field)), ast.Expr(value=ast.Constant(value=str(text))):
                    found[owner.name, field] = " ".join(text.split())
    return found

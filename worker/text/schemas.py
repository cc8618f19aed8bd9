"""What a tool's JSON schema says of a value. A client may send anything as one, so its shape is not trusted."""

import json
from typing import Any, NamedTuple
from urllib.parse import unquote

from worker.text.literals import literal

_TYPES = {type(None): "null", bool: "boolean", int: "number", float: "number", str: "string", list: "array"}
# So that a value costs little, however large the schema.
_MOST_OPTIONS = 256


def type_of(value: Any) -> str:
    return _TYPES.get(type(value), "object")


def followed(reference: Any, root: Any) -> Any:
    """What a `$ref` points to within `root`, or None."""
    if not (isinstance(reference, str) and (reference == "#" or reference.startswith("#/"))):
        return None
    for step in unquote(reference).split("/")[1:]:
        if isinstance(root, list):
            root = {str(number): one for number, one in enumerate(root)}
        root = root.get(step.replace("~1", "/").replace("~0", "~")) if isinstance(root, dict) else None
    return root


class Expected(NamedTuple):
    """The schemas that a value may follow, with references and unions laid out flat."""

    options: list[dict[str, Any]]
    root: Any

    @classmethod
    def of(cls, schemas: list[Any], root: Any) -> "Expected":
        waiting, options = list(schemas), dict[int, dict[str, Any]]()
        while waiting and len(options) < _MOST_OPTIONS:
            if isinstance(one := waiting.pop(), dict) and id(one) not in options:
                options[id(one)] = one
                waiting.append(followed(one.get("$ref"), root))
                waiting += [other for union in ("anyOf", "oneOf", "allOf") for other in _listed(one.get(union))]
        return cls(list(options.values()), root)

    def field(self, key: str) -> "Expected":
        named = [one["properties"].get(key) for one in self.options if isinstance(one.get("properties"), dict)]
        others = [one.get("additionalProperties") for one in self.options]
        return self.of(named if any(named) else others, self.root)

    def item(self, number: int) -> "Expected":
        placed = [item for one in self.options for item in _listed(one.get("prefixItems"))[number : number + 1]]
        return self.of(placed or [one.get("items") for one in self.options], self.root)

    @property
    def constants(self) -> list[Any]:
        listed = [value for one in self.options for value in _listed(one.get("enum"))]
        return listed + [one["const"] for one in self.options if "const" in one]

    @property
    def types(self) -> set[str]:
        """Empty if the schema names none."""
        named = {str(name) for one in self.options for name in _listed(one.get("type"))}
        nullable = {"null" for one in self.options if one.get("nullable") is True}
        return named | nullable | set(map(type_of, self.constants))

    def typed(self, text: str, *, is_text: bool | None = None) -> Any:
        """Only the schema can tell the text "1" from the number, unless the format says whether it `is_text`."""
        types, value = self.types, literal(text, text)
        if (is_text and (not types or "string" in types)) or (is_text is None and text in self.constants):
            return text
        if "string" in types:
            # A number is a sound string too, and so is read as one unless the format or the schema singles it out.
            is_other = is_text is False or value in self.constants or type_of(value) in ("null", "array", "object")
            fits = type_of(value) in types or (type(value) is int and "integer" in types)
            return value if is_other and fits and not isinstance(value, str) else text
        if not text.strip():
            return next((json.loads(empty) for name, empty in _EMPTY.items() if name in types), text)
        return value


_EMPTY = {"array": "[]", "object": "{}", "null": "null"}


def _listed(value: Any) -> list[Any]:
    return [] if value is None else value if isinstance(value, list) else [value]

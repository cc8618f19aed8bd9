"""Reads YAML so that a mistake in it can be named by its file, line and key."""

import difflib
from collections import Counter
from pathlib import Path
from typing import Any

import yaml
from pydantic import ValidationError

from shared.errors import FatalError, first_problem
from shared.system.text_files import read_text

MAX_NESTING = 32

Location = tuple[int | str, ...]


def read_entries(path: Path) -> list["Entry"]:
    """One value, a list of them, or several documents."""
    text = read_text(path)
    try:
        _check_nesting(path, text)
        roots = list(yaml.compose_all(text, yaml.SafeLoader))
        nodes = [node for root in roots for node in (root.value if isinstance(root, yaml.SequenceNode) else [root])]
        return [Entry(path.absolute(), node) for node in nodes if node.tag != "tag:yaml.org,2002:null"]
    except yaml.MarkedYAMLError as error:
        line = (error.problem_mark.line if error.problem_mark else 0) + 1
        raise FatalError(f"{path}, line {line}: it is not YAML: {error.problem}.") from None
    except (yaml.YAMLError, ValueError) as error:
        raise FatalError(f"{path} is not YAML: {str(error).splitlines()[0]}.") from None


def _check_nesting(path: Path, text: str) -> None:
    """Before the parser, which would recurse without end."""
    depth = 0
    for event in yaml.parse(text, yaml.SafeLoader):
        depth += isinstance(event, yaml.CollectionStartEvent) - isinstance(event, yaml.CollectionEndEvent)
        if depth > MAX_NESTING and event.start_mark:
            raise FatalError(f"{path}, line {event.start_mark.line + 1}: it is nested over {MAX_NESTING} levels deep.")


class Entry:
    def __init__(self, path: Path, node: yaml.Node) -> None:
        self.path, self._node = path, node
        self._check_once(node, ())
        self.data: Any = yaml.SafeLoader("").construct_document(node)

    def place(self, *location: int | str) -> str:
        """As near to `location` as the file goes."""
        node, line = self._node, self._node.start_mark.line
        for step in location:
            if not (found := _step_into(node, step)):
                break
            line, node = found[0].start_mark.line, found[1]
        key = "".join(f"[{step}]" if isinstance(step, int) else f".{step}" for step in location).lstrip(".")
        return f"{self.path}, line {line + 1}" + (f", {key}" if key else "")

    def validate(self, schema: Any, data: dict[str, Any], *under: str) -> Any:
        try:
            return schema(**{str(name): value for name, value in data.items()})
        except ValidationError as error:
            location, problem = first_problem(error)
            raise FatalError(f"{self.place(*under, *location)}: {problem}.") from None

    def unknown_fields(self, known: set[str], *under: str, passed_over: frozenset[str] = frozenset()) -> list[str]:
        """Their places, at the top or in one section. One that is nearly a known name is an error."""
        places = []
        for name in (self.data.get(under[0]) or {}) if under else self.data:
            if name not in known | passed_over:
                places.append(self.place(*under, name))
                if near := difflib.get_close_matches(str(name), known, 1, cutoff=0.85):
                    raise FatalError(f"{places[-1]}: there is no such key; did you mean {near[0]}?")
        return places

    def _check_once(self, node: yaml.Node, under: Location) -> None:
        """YAML would let the later of two values win in silence."""
        pairs = node.value if isinstance(node, yaml.MappingNode) and len(under) < 2 else []
        keys = [str(key.value) for key, _ in pairs if isinstance(key, yaml.ScalarNode) and key.value != "<<"]
        if twice := next((key for key, count in Counter(keys).items() if count > 1), None):
            raise FatalError(f"{self.place(*under, twice)}: it is given twice.")
        for key, value in pairs:
            self._check_once(value, (*under, str(key.value)))


def _step_into(node: yaml.Node, step: int | str) -> tuple[yaml.Node, yaml.Node] | None:
    """The key and the value that a step leads to. An item of a list is both."""
    if isinstance(node, yaml.MappingNode):
        pairs = {str(key.value).replace("-", "_"): (key, value) for key, value in node.value}
        return pairs.get(str(step).replace("-", "_"))
    if isinstance(node, yaml.SequenceNode) and isinstance(step, int) and step < len(node.value):
        return node.value[step], node.value[step]
    return None

"""Reads YAML so that a mistake in it can be named by its file, line and key."""

import difflib
import re
import unicodedata
from collections import Counter
from pathlib import Path
from typing import Any

import yaml
from pydantic import ValidationError

from shared.errors import FatalError, first_problem
from shared.system.text_files import read_text

MAX_NESTING = 32
# In a line's indentation, after a list's dash, or on either side of a key's colon.
_ODD_SPACE = re.compile(r"^[ -]*+(?:[\w.-]++(?::|(?=\s*+:)))?([\xa0\u2000-\u200b\u202f\u3000][\xa0 ]*+)", re.MULTILINE)

Location = tuple[int | str, ...]


def read_entries(path: Path) -> list["Entry"]:
    """One value, a list of them, or several documents."""
    text = read_text(path)
    try:
        _check_spaces(path, text)
        _check_nesting(path, text)
        roots = list(yaml.compose_all(text, yaml.SafeLoader))
        nodes = [node for root in roots for node in (root.value if isinstance(root, yaml.SequenceNode) else [root])]
        return [Entry(path.absolute(), node) for node in nodes if node.tag != "tag:yaml.org,2002:null"]
    except yaml.MarkedYAMLError as error:
        line = (error.problem_mark.line if error.problem_mark else 0) + 1
        raise FatalError(f"{path}, line {line}: it is not YAML: {error.problem}.") from None
    except (yaml.YAMLError, ValueError) as error:
        raise FatalError(f"{path} is not YAML: {str(error).splitlines()[0]}.") from None


def _check_spaces(path: Path, text: str) -> None:
    """Text that is copied from a web page has no-break spaces. YAML reads one as part of a word, and stumbles later."""
    if not (suspects := [index for found in _ODD_SPACE.finditer(text) for index in range(*found.span(1))]):
        return
    plain = list(text)
    for index in suspects:
        plain[index] = " "
    # In a quoted text or a block, such as a prompt, it is meant.
    tokens = (one for one in yaml.scan("".join(plain), yaml.SafeLoader) if isinstance(one, yaml.ScalarToken))
    meant = {index for one in tokens if one.style for index in range(one.start_mark.index, one.end_mark.index)}
    if stray := [one for one in suspects if one not in meant]:
        index = stray[0]
        line, name = text.count("\n", 0, index) + 1, unicodedata.name(text[index]).lower()
        raise FatalError(
            f"{path}, line {line}: it has U+{ord(text[index]):04X} ({name}), where YAML needs a plain space."
        )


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

    @property
    def named(self) -> dict[str, Any]:
        """Its data. A name that is missing or empty is the file's."""
        return dict(self.data) | ({"name": self.path.stem} if self.data.get("name") in (None, "") else {})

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

"""Whether a reply that the manual shows is a trimmed copy of a real one, but for ids, numbers and the model's words."""

import json
import re

# A client branches on these, so their values count too.
_EXACT = {"object", "type", "role", "code", "param", "status", "done", "endpoint", "output_format"}
_VARYING = re.compile(r"sk-baton-[\w-]*|\b[\w.-]+-[0-9a-f]{8}\b|(?<![a-z])[0-9a-f]{8,}\b|-?\d[\d.,:-]*(?:e-\d+)?")


def has_shape(shown, real, key=""):
    if isinstance(shown, dict):
        return isinstance(real, dict) and all(
            name in real and has_shape(shown[name], real[name], name) for name in shown
        )
    if isinstance(shown, list):
        return isinstance(real, list) and all(any(has_shape(item, other) for other in real) for item in shown)
    if key in _EXACT:
        return shown == real
    return type(shown) is type(real) or {type(shown), type(real)} == {int, float}


def is_shown_by(reply, printed):
    if reply.language == "json":
        return has_shape(json.loads(reply.text), json.loads(printed))
    if reply.note == "the model's words":
        return bool(printed.strip()) and '"error"' not in printed
    # CSV starts with a byte order mark. Each search goes on from the last match, so the order counts.
    real = iter(printed.removeprefix("\ufeff").splitlines())
    shown = [line for line in reply.text.splitlines() if line.strip() not in ("", "…")]
    return bool(shown) and all(any(_is_like(line, other) for other in real) for line in shown)


def _is_like(shown, real):
    (label, shown_json), (real_label, real_json) = _split(shown), _split(real)
    pattern = ".*".join(re.escape(part.strip()) for part in _plain(label).split("…"))
    return bool(re.fullmatch(pattern, _plain(real_label))) and has_shape(shown_json, real_json)


def _split(line):
    """Into its text, and the JSON object that ends it, if one does."""
    label, brace, rest = line.partition("{")
    try:
        return label, json.loads(brace + rest)
    except ValueError:
        return line, None


def _plain(text):
    return " ".join(_VARYING.sub("#", text).split())

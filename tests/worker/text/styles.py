"""Small chat templates, one for each shape of call. Their markers are made up, so only probing can find them."""

from typing import NamedTuple

_LITERAL = (
    "{% macro show(v) %}{% if v is string %}<|q|>{{ v }}<|q|>{% elif v is mapping %}{{ '{' }}"
    "{% for k, x in v | dictsort %}{{ k }}:{{ show(x) }}{{ ',' if not loop.last }}{% endfor %}{{ '}' }}"
    "{% elif v is iterable %}[{% for x in v %}{{ show(x) }}{{ ',' if not loop.last }}{% endfor %}]"
    "{% else %}{{ v | tojson }}{% endif %}{% endmacro %}"
)
_NESTED = (
    "{% macro show(v) %}{% if v is mapping %}{% for k, x in v.items() %}<|ns|><{{ k }}>{{ show(x) }}<|ns|></{{ k }}>"
    "{% endfor %}{% elif v is string %}{{ v }}{% elif v is iterable %}"
    "{% for x in v %}<|ns|><li>{{ show(x) }}<|ns|></li>{% endfor %}{% else %}{{ v | tojson }}{% endif %}{% endmacro %}"
)


class Style(NamedTuple):
    """`call` sees a call's function as `f`, and `arguments` loops over its keys `k` and values `v`."""

    call: str
    argument: str = ""
    around_calls: tuple[str, str] = ("", "")
    between: str = ""
    thought: str = "<hm>\nTHOUGHT\n</hm>\n"
    answer: str = "TEXT"
    bridge: str = ""
    prompt_end: str = ""
    macros: str = ""

    @property
    def source(self):
        arguments = "{% for k, v in f.arguments.items() %}" + self.argument + "{% endfor %}"
        opening, closing = self.around_calls
        return "".join(
            [
                self.macros + "{% if tools %}{{ tools | tojson }}{% endif %}{% for m in messages %}<|{{ m.role }}|>",
                "{% if m.role != 'assistant' %}{{ m.content }}{% else %}{% if m.reasoning_content %}",
                self.thought.replace("THOUGHT", "{{ m.reasoning_content }}").replace("\n", "{{ '\\n' }}"),
                "{% endif %}{% if m.content %}" + self.answer.replace("TEXT", "{{ m.content }}"),
                "{% if m.tool_calls %}" + self.bridge + "{% endif %}{% endif %}{% if m.tool_calls %}" + opening,
                "{% for call in m.tool_calls %}{% set f = call.function %}" + self.call.replace("ARGUMENTS", arguments),
                "{% if not loop.last %}"
                + self.between
                + "{% endif %}{% endfor %}"
                + closing
                + "{% endif %}{% endif %}",
                "{{ eos_token }}{% endfor %}{% if add_generation_prompt %}<|assistant|>" + self.prompt_end,
                "{% endif %}",
            ]
        )


_JSON = "{{ f.arguments | tojson }}"
_TEXT_OR_JSON = "{{ v if v is string else v | tojson }}"
STYLES = {
    "objects in a list": Style(
        '{"n": "{{ loop.index0 }}", "tool": "{{ f.name }}", "with": ' + _JSON + "}", "", ("<|do|>[", "]<|od|>"), ", "
    ),
    "the name as a key": Style('{"{{ f.name }}": ' + _JSON + "}", "", ("<|do|>[", "]<|od|>"), ", "),
    "a numbered head": Style(
        "<|call|>fn.{{ f.name }}:{{ loop.index0 }}<|with|>" + _JSON + "<|done|>", "", ("<|do|>", "<|od|>")
    ),
    "an id and a fence": Style("<|call|>{{ call.id }}<|to|>{{ f.name }}\n```json\n" + _JSON + "\n```<|done|>"),
    "arguments as text": Style("<run={{ f.name }}>{{ '' + f.arguments }}</run>"),
    "tags": Style(
        '<use tool="{{ f.name }}">\nARGUMENTS</use>',
        '<set key="{{ k }}">\n' + _TEXT_OR_JSON + "\n</set>\n",
        ("<uses>\n", "\n</uses>"),
        prompt_end="<hm>\n",
    ),
    "tags as Python prints them": Style("<run={{ f.name }}>ARGUMENTS</run>", "<set={{ k }}>{{ v }}</set>"),
    "tags with an escape": Style(
        "<run={{ f.name }}>ARGUMENTS</run>",
        "<set={{ k }}>{{ '<![RAW[' + v + ']]>' if v is string and '<' in v else v }}</set>",
    ),
    "tags that say their type": Style(
        '<use tool="{{ f.name }}">ARGUMENTS</use>',
        '<set key="{{ k }}" text="{{ (v is string) | tojson }}">' + _TEXT_OR_JSON + "</set>",
    ),
    "nested tags": Style(
        '<|ns|><use tool="{{ f.name }}">{{ show(f.arguments) }}<|ns|></use>',
        around_calls=("<|ns|><tool_call>", "<|ns|></tool_call>"),
        macros=_NESTED,
    ),
    "a token for a quote": Style("<|do|>run:{{ f.name }}{{ show(f.arguments) }}<|od|>", macros=_LITERAL),
    "Python": Style(
        "{{ f.name }}(ARGUMENTS)",
        "{{ k }}={{ v | tojson if v is string else v }}{{ ', ' if not loop.last }}",
        ("<|do|>[", "]<|od|>"),
        ", ",
    ),
    "a message for each part": Style(
        "<|to|>{{ f.name }}<|says|>" + _JSON,
        between="<|next|>",
        thought="<|ponders|>THOUGHT<|next|>",
        answer="<|tells|>TEXT",
        bridge="<|next|>",
    ),
    "recipients": Style(
        "{{ f.name }}\n" + _JSON, between="%%%", thought="", answer="user\nTEXT", bridge="%%%", prompt_end=""
    ),
    "a wrapped answer": Style(
        "<|call|>{{ f.name }}<|with|>" + _JSON, "", ("<|do|>", "<|od|>"), answer="<|say|>TEXT<|said|>"
    ),
}

"""Small chat templates, each with one of the tempers that real ones have."""

from bench.harness.checkpoints import byte_tokenizer
from worker.text.profile import TextProfile
from worker.text.templates import jinja_template
from worker.text.tools import with_tools
from worker.text.vocabulary import Vocabulary

_CALL = (
    '<tool_call>\n{"name": "{{ call.function.name }}", "arguments": {{ call.function.arguments | tojson }}}\n'
    "</tool_call>"
)
_CALLS = "{% for call in m.tool_calls or [] %}" + _CALL + "{% endfor %}"
_TOOLS = "{% if tools %}<|start|>tools\n{{ tools | tojson }}<|end|>{% endif %}"


def template(check="", shown="true", body="{{ m.content }}" + _CALLS, tools=_TOOLS):
    """`check` is what it refuses, and `shown` is what it does not drop."""
    refusal = f"{{% if {check} %}}{{{{ raise_exception('No') }}}}{{% endif %}}" if check else ""
    turn = f"{{% if {shown} %}}<|start|>{{{{ m.role }}}}\n{body}<|end|>{{% endif %}}"
    opening = "{% if add_generation_prompt %}<|start|>assistant\n{% endif %}"
    return f"{tools}{{% for m in messages %}}{refusal}{turn}{{% endfor %}}{opening}"


_BEFORE = "(loop.previtem or {'role': ''})"
TEMPERS = {
    "takes anything": template(),
    "no system, no tools, and turns alternate": template(
        "m.role != ['user', 'assistant'][loop.index0 % 2]", body="{{ m.content }}", tools=""
    ),
    "drops every system message": template(shown="m.role != 'system'"),
    "drops a late system message": template(shown="m.role != 'system' or loop.first"),
    "refuses a late system message, and needs a question": template(
        "(m.role == 'system' and not loop.first) or 'user' not in messages | map(attribute='role')"
    ),
    "no user after a result, and no role twice": template(
        f"m.role in ('user', 'assistant') and {_BEFORE}.role in (m.role, 'tool' if m.role == 'user' else 'none')"
    ),
    "a result must follow its call": template(
        f"m.role == 'tool' and {_BEFORE}.role != 'tool' and not {_BEFORE}.tool_calls"
    ),
    "one call a turn": template("m.tool_calls and m.tool_calls | length > 1"),
    "drops the text beside a call": template(body="{% if not m.tool_calls %}{{ m.content }}{% endif %}" + _CALLS),
    "ids of nine letters": template("m.role == 'tool' and m.tool_call_id | length != 9"),
    "results need names": template("m.role == 'tool' and not m.name"),
    "arguments must be an object": template(
        "m.tool_calls and m.tool_calls | map(attribute='function.arguments') | reject('mapping') | list"
    ),
    "no empty turn, and the user speaks last": template(
        "not (m.content or m.tool_calls) or (loop.last and m.role == 'assistant' and add_generation_prompt)"
    ),
    "every reply has its reasoning": template("m.role == 'assistant' and m.reasoning_content is undefined"),
    "one question only": template("not loop.first", body="{{ m.content }}", tools=""),
}


def profile_of(source, tokenizer=None, **fields):
    tokenizer = tokenizer or byte_tokenizer()
    vocabulary, render = Vocabulary(tokenizer.backend_tokenizer), jinja_template(tokenizer, source)
    return with_tools(TextProfile(vocabulary, render, frozenset(), template_source=source, **fields))

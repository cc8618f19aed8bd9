"""Chat templates for models that were trained on one of FastChat's conversations, and came without any."""

import json

CURIOUS_HUMAN = (
    "A chat between a curious human and an artificial intelligence assistant. "
    "The assistant gives helpful, detailed, and polite answers to the human's questions."
)
VICUNA_TURNS = {"system": ("", " "), "user": ("USER: ", " "), "assistant": ("ASSISTANT: ", "</s>")}
_CHATML_TURNS = {role: (f"<|im_start|>{role}\n", "<|im_end|>\n") for role in ("system", "user", "assistant")}


def chat_template(system: str, turns: dict[str, tuple[str, str]], reply_start: str, image: str = "") -> str:
    """A Jinja template that puts each message between its role's two texts, after `system` if it has none."""
    return (
        f"{{% set turns = {json.dumps(turns)} %}}"
        "{% if messages[0].role != 'system' %}"
        f"{{{{ turns.system[0] + {json.dumps(system, ensure_ascii=False)} + turns.system[1] }}}}"
        "{% endif %}{% for message in messages %}{% set around = turns.get(message.role, turns.user) %}{{ around[0] }}"
        "{% if message.content is string %}{{ message.content }}{% else %}{% for part in message.content %}"
        f"{{{{ part.text if part.type == 'text' else {json.dumps(image)} }}}}"
        "{% endfor %}{% endif %}{{ around[1] }}{% endfor %}"
        f"{{% if add_generation_prompt %}}{{{{ {json.dumps(reply_start)} }}}}{{% endif %}}"
    )


NAMED_TEMPLATES = {
    "vicuna_v1.1": "{{ bos_token }}"
    + chat_template(CURIOUS_HUMAN.replace("human", "user"), VICUNA_TURNS, "ASSISTANT:"),
    "llava_v1": chat_template(CURIOUS_HUMAN, VICUNA_TURNS, "ASSISTANT:", image="<image>\n"),
    "qwen-7b-chat": chat_template("You are a helpful assistant.", _CHATML_TURNS, "<|im_start|>assistant\n"),
}


def names_a_file(template: str) -> bool:
    """A chat template is given as Jinja, by one of these names, or as the file that holds it."""
    return not ("{{" in template or "{%" in template or template in NAMED_TEMPLATES)

"""What a model is, for the clients that show it or adapt to it. A card holds this as JSON, in its `facts`."""

from typing import Any

import msgspec


class Facts(msgspec.Struct, frozen=True, omit_defaults=True):
    """What is not known is empty or zero."""

    # Its architecture, as its config or its GGUF header names it.
    family: str = ""
    # Of its files: safetensors, pytorch or gguf.
    format: str = ""
    quantization: str = ""
    parameters: int = 0
    weight_bytes: int = 0
    embedding_length: int = 0
    can_think: bool = False
    # Its engine can keep penalties to the last few tokens.
    has_repetition_window: bool = False
    system_prompt: str = ""
    # What it sets for a request that does not, under the names of a model file's `defaults`.
    defaults: dict[str, Any] = {}

    @classmethod
    def of(cls, card: dict[str, str]) -> "Facts | None":
        """None if no worker has loaded the model yet, or only an older one."""
        try:
            return msgspec.json.decode(card.get("facts", ""), type=cls)
        except msgspec.DecodeError:
            return None

    @property
    def card_fields(self) -> dict[str, str]:
        return {"facts": msgspec.json.encode(self).decode()}

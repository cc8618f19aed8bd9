"""What a model file may hold. It is LocalAI's format, with a few keys of our own."""

import re
from functools import cached_property
from pathlib import Path
from typing import Annotated, Any

from pydantic import AfterValidator, AliasChoices, BaseModel, BeforeValidator, ConfigDict, Field, model_validator

from shared.models.localai.go_template import GoTemplate
from shared.settings import ModelName

_PROMPT_FIELDS = frozenset(
    "Input Instruction SystemPrompt SuppressSystemPrompt Functions MessageIndex ReasoningEffort Metadata".split()
)
_MESSAGE_FIELDS = frozenset(
    "Role RoleName Content SystemPrompt Function FunctionName FunctionCall MessageIndex LastMessage".split()
)
TEMPLATE_FIELDS = dict.fromkeys(("chat", "completion", "function"), _PROMPT_FIELDS) | {"chat_message": _MESSAGE_FIELDS}


def _is_a_pattern(pattern: str) -> str:
    try:
        re.compile(pattern)
    except re.error as error:
        raise ValueError(f"it is not a regular expression: {error}") from None
    return pattern


_one_or_more = BeforeValidator(lambda given: [given] if isinstance(given, str) else given)


class Section(BaseModel):
    model_config = ConfigDict(coerce_numbers_to_str=True, allow_inf_nan=False)

    @model_validator(mode="before")
    @classmethod
    def _drop_empty(cls, data: Any) -> Any:
        return {name: value for name, value in data.items() if value is not None} if isinstance(data, dict) else data


class Parameters(Section):
    model: str = ""
    temperature: float | None = Field(None, ge=0)
    top_p: float | None = Field(None, ge=0, le=1)
    top_k: int | None = Field(None, ge=-1)
    min_p: float | None = Field(None, ge=0, le=1)
    repetition_penalty: float | None = Field(
        None, ge=0, le=10, validation_alias=AliasChoices("repetition_penalty", "repeat_penalty")
    )
    frequency_penalty: float | None = Field(None, ge=-2, le=2)
    presence_penalty: float | None = Field(None, ge=-2, le=2)
    max_tokens: int | None = Field(None, validation_alias=AliasChoices("max_tokens", "max_new_tokens"))
    seed: int | None = None

    @property
    def sampling(self) -> dict[str, Any]:
        values = self.model_dump(exclude_none=True, exclude={"model", "max_tokens", "seed"})
        # To LocalAI, a repetition penalty of 0 is one that is not set.
        return {name: value for name, value in values.items() if value or name != "repetition_penalty"}


class Templates(Section):
    """Once the file has been read, each is a template's text."""

    chat: str = ""
    chat_message: str = ""
    completion: str = ""
    function: str = ""
    join_chat_messages_by_character: str = "\n"
    use_tokenizer_template: bool = False

    @cached_property
    def parsed(self) -> dict[str, GoTemplate]:
        sources = {name: getattr(self, name) for name in TEMPLATE_FIELDS}
        return {name: GoTemplate(source, TEMPLATE_FIELDS[name]) for name, source in sources.items() if source}

    @property
    def renders_chat(self) -> bool:
        return bool(self.chat or self.chat_message) and not self.use_tokenizer_template


class Download(Section):
    filename: str = ""
    uri: str = ""


class ModelFile(Section):
    name: ModelName
    aliases: Annotated[list[ModelName], _one_or_more] = []
    # Once the file has been read: a path or a hub id.
    source: str = ""
    backend: str = ""
    parameters: Parameters = Parameters()
    context_size: int | None = None
    stopwords: Annotated[list[str], _one_or_more] = []
    system_prompt: str = ""
    roles: dict[str, str] = {}
    template: Templates = Templates()
    chat_template: str = ""
    cutstrings: Annotated[list[Annotated[str, AfterValidator(_is_a_pattern)]], _one_or_more] = []
    trimspace: Annotated[list[str], _one_or_more] = []
    trimsuffix: Annotated[list[str], _one_or_more] = []
    threads: int | None = Field(None, ge=0)
    gpu_layers: int | None = None
    embeddings: bool = False
    mmproj: str = ""
    lora_adapter: str = ""
    lora_adapters: Annotated[list[str], _one_or_more] = []
    download_files: list[Download] = []
    # Settings of `baton worker`. Once the file has been read, with those that its other keys imply.
    worker: dict[str, Any] = {}
    path: Path = Field(Path(), exclude=True)
    # What its worker should warn of.
    notes: list[str] = Field([], exclude=True)

    @property
    def behaviour(self) -> dict[str, Any]:
        """All in it that shapes a reply."""
        shaping = {"stopwords", "system_prompt", "roles", "template", "cutstrings", "trimspace", "trimsuffix"}
        return self.model_dump(include=shaping) | self.parameters.model_dump(exclude={"model"})

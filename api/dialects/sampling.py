"""What any request for text may ask. A field means the same in every dialect, whichever server's spelling it is."""

import re
from typing import Annotated, Any

from pydantic import AliasChoices, Field, field_validator

from api.dialects.base import (
    LARGEST_INT,
    Count,
    GenerationRequest,
    Probability,
    Schema,
    Seed,
    StopString,
    Temperature,
    reasoning_options,
)
from api.dialects.constraints import ConstraintFields, OutputConfig
from shared.jobs import Constraint, GenerateJob, Sampling, Truncation

_MAX_BIASES = 1024
# Of several, the first counts.
_LIMITS = ("max_completion_tokens", "max_output_tokens", "max_tokens", "max_new_tokens", "n_predict")
_CONSTRAINTS = frozenset(ConstraintFields.model_fields)

# Each with the values that ask for nothing. With none listed, those are zero, false and whatever is empty.
_NOT_HONOURED: dict[str, tuple[object, ...]] = {
    # OpenAI's and Anthropic's
    "modalities": (["text"],),
    "web_search_options": (None,),  # Even an empty object asks for a search.
    "best_of": (1,),
    "text": ({}, {"format": {"type": "text"}}),
    **dict.fromkeys(["audio", "moderation", "mcp_servers", "container"], ()),
    # Those that only some dialects have
    **dict.fromkeys(["suffix", "echo", "logprobs", "top_logprobs", "tools", "functions"], ()),
    **dict.fromkeys(["system", "instructions", "continue_final_message", "add_special_tokens"], ()),
    "add_generation_prompt": (True,),
    # vLLM's and SGLang's
    **dict.fromkeys(["skip_special_tokens", "include_reasoning", "separate_reasoning"], (True,)),
    "length_penalty": (1,),
    "truncation_side": ("left",),
    "prompt_logprobs": (None,),
    **dict.fromkeys(["min_tokens", "min_new_tokens", "use_beam_search", "bad_words", "allowed_token_ids"], ()),
    **dict.fromkeys(["include_stop_str_in_output", "no_stop_trim", "stop_regex", "repetition_detection"], ()),
    **dict.fromkeys(["chat_template", "documents", "prompt_embeds", "mm_processor_kwargs", "lora_path"], ()),
    **dict.fromkeys(["structural_tag", "guided_whitespace_pattern", "logits_processors", "vllm_xargs"], ()),
    **dict.fromkeys(["custom_logit_processor", "return_token_ids", "return_tokens_as_token_ids"], ()),
    "logprob_token_ids": (),
    **dict.fromkeys(["thinking_token_budget", "thinking_budget_tokens", "reasoning_budget"], (-1,)),
    # llama.cpp's, and those of its front ends
    **dict.fromkeys(["typical_p", "typ_p", "typical", "tfs_z", "tfs"], (1,)),
    **dict.fromkeys(["top_n_sigma", "t_max_predict_ms", "adaptive_target"], (0, -1)),
    "min_keep": (0, 1),
    "reasoning_format": ("auto", "deepseek"),
    "parse_tool_calls": (True,),
    **dict.fromkeys(["mirostat", "mirostat_mode", "dynatemp_range", "dry_multiplier", "xtc_probability"], ()),
    **dict.fromkeys(["samplers", "top_a", "smoothing_factor", "n_indent", "lora", "image_data"], ()),
    **dict.fromkeys(["n_probs", "post_sampling_probs", "grammar_lazy", "grammar_triggers"], ()),
    # TGI's and transformers'
    "num_beams": (1,),
    **dict.fromkeys(["watermark", "adapter_id", "tool_prompt", "guideline", "parameters", "top_n_tokens"], ()),
    **dict.fromkeys(["return_full_text", "decoder_input_details", "no_repeat_ngram_size", "penalty_alpha"], ()),
}


class Reasoning(Schema):
    effort: str | None = None
    """How much to think, such as `low`, `medium` or `high`. `none` and `minimal` turn reasoning off."""
    enabled: bool | None = Field(None, exclude=True)
    """Turn reasoning on or off."""


class Thinking(Schema):
    type: str = ""
    """`disabled` turns reasoning off, and `enabled` or `adaptive` turns it on. A budget of tokens is not enforced."""


class TemplateFields(Schema):
    """Those that tell a chat template how much to think."""

    reasoning_effort: str | None = None
    """How much a reasoning model thinks, such as `low`, `medium` or `high`. `none` and `minimal` turn reasoning off. It
    has no effect if the model's chat template has no such setting."""
    reasoning: Reasoning = Reasoning()
    """Another place for the reasoning settings. It may also be true, false or an effort."""
    thinking: Thinking = Thinking()
    """Anthropic's switch for reasoning. It may also be true or false."""
    output_config: OutputConfig = OutputConfig()
    """Anthropic's place for the reply's format and the reasoning effort."""
    enable_thinking: bool | None = None
    """Turn reasoning on or off. It overrides `reasoning` and `thinking`."""
    chat_template_kwargs: dict[str, Any] = Field(
        {}, validation_alias=AliasChoices("chat_template_kwargs", "chat_template_args")
    )
    """Variables for the model's chat template. They override the reasoning settings."""

    @field_validator("reasoning", mode="before", json_schema_input_type=Reasoning)
    @classmethod
    def _as_reasoning(cls, given: object) -> object:
        return {"enabled" if isinstance(given, bool) else "effort": given} if isinstance(given, bool | str) else given

    @field_validator("thinking", mode="before", json_schema_input_type=Thinking)
    @classmethod
    def _as_thinking(cls, given: object) -> object:
        return {"type": "enabled" if given else "disabled"} if isinstance(given, bool) else given

    def template_options(self) -> dict[str, Any]:
        options = reasoning_options(self.reasoning_effort or self.reasoning.effort or self.output_config.effort)
        thinks = self.thinking.type != "disabled" if self.thinking.type else None
        for switch in (thinks, self.reasoning.enabled, self.enable_thinking):
            options |= {} if switch is None else {"enable_thinking": switch}
        return options | self.chat_template_kwargs


class SamplingRequest(GenerationRequest, ConstraintFields, TemplateFields):
    max_completion_tokens: Count | None = Field(None, ge=1)
    """The most tokens to generate, reasoning included. Unset: the model's default, or until the context is full. It
    overrides the other names for this limit."""
    max_tokens: Count | None = Field(None, ge=1)
    """Another name for `max_completion_tokens`."""
    max_output_tokens: Count | None = Field(None, ge=1)
    """The most tokens to generate, as the Responses API names it."""
    max_new_tokens: Count | None = Field(None, ge=0)
    """The most tokens to generate, as transformers names it."""
    n_predict: Count | None = Field(None, ge=-2)
    """The most tokens to generate, as llama.cpp names it. Below 0: until the context is full."""
    temperature: Temperature | None = None
    """Higher values make the reply more random, and 0 always takes the likeliest token. Unset: the model's default, or
    1."""
    do_sample: bool = True
    """False is the same as a temperature of 0, unless a temperature is given."""
    top_p: Probability | None = None
    """Draw only from the likeliest tokens whose probabilities add up to this. Unset: the model's default, or 1."""
    top_k: Count | None = Field(None, ge=-1)
    """Draw only from this many of the likeliest tokens. 0 and -1 keep them all. Unset: the model's default, or all."""
    min_p: Probability | None = None
    """Leave out tokens that are less likely than this share of the likeliest. Unset: the model's default, or 0."""
    frequency_penalty: float | None = Field(None, ge=-2, le=2)
    """Above 0, a token becomes less likely each time that the reply has it."""
    presence_penalty: float | None = Field(None, ge=-2, le=2)
    """Above 0, a token becomes less likely once the reply has it."""
    repetition_penalty: float | None = Field(
        None, ge=0.01, le=10, validation_alias=AliasChoices("repetition_penalty", "repeat_penalty")
    )
    """Above 1, tokens that are in the prompt or the reply become less likely. Unset: the model's default, or 1."""
    repetition_window: Count | None = Field(
        None, ge=-1, validation_alias=AliasChoices("repeat_last_n", "repetition_penalty_range")
    )
    """The penalties count only this many of the last tokens. -1 counts all."""
    logit_bias: dict[str, Annotated[float, Field(ge=-100, le=100)]] = Field({}, max_length=_MAX_BIASES, fail_fast=True)
    """A number from -100 to 100 to add to each token's logit, by the token's id. It may also be a list of pairs, in
    which false bans a token."""
    seed: Seed | None = Field(None, validation_alias=AliasChoices("seed", "random_seed"))
    """The same request with the same seed makes the same random draws. Unset: the model's default, or a random one."""
    n: int = Field(1, ge=1, le=128, validation_alias=AliasChoices("n", "n_cmpl"))
    """How many replies to generate for each prompt."""
    stop: list[StopString] = Field([], max_length=64)
    """End the reply at this text, or at any of a list. The text itself is not sent."""
    stop_sequences: list[StopString] = Field([], max_length=64)
    """Anthropic's name for `stop`. If both are given, both apply."""
    stop_token_ids: list[Annotated[int, Field(ge=0, lt=2**31)]] = Field([], max_length=64)
    """End the reply at any of these tokens."""
    ignore_eos: bool = False
    """Go on past the model's end token, until the limit on tokens."""
    truncate_prompt_tokens: Count | None = Field(
        None, ge=-1, validation_alias=AliasChoices("truncate_prompt_tokens", "truncate")
    )
    """Keep only this many of the prompt's last tokens. -1 keeps as many as fit."""
    truncation: str | bool = "disabled"
    """`auto` or true drops a chat's oldest turns until it fits the context. Otherwise one that is too long gets a
    400."""

    not_honoured = _NOT_HONOURED

    @field_validator("stop", "stop_sequences", mode="before", json_schema_input_type=StopString | list[StopString])
    @classmethod
    def _as_list(cls, stop: object) -> object:
        return [stop] if isinstance(stop, str) else stop

    @field_validator("truncate_prompt_tokens", mode="before", json_schema_input_type=int | bool)
    @classmethod
    def _as_length(cls, given: object) -> object:
        return (-1 if given else None) if isinstance(given, bool) else given

    @field_validator("logit_bias", mode="before", json_schema_input_type=dict[str, float] | list[list[float | bool]])
    @classmethod
    def _as_mapping(cls, given: object) -> object:
        """llama.cpp takes a list of pairs too, and false to ban a token."""
        if not isinstance(given, list | dict) or len(given) > _MAX_BIASES:
            return given
        pairs = given if isinstance(given, list) else list(map(list, given.items()))
        if not all(isinstance(pair, list) and len(pair) == 2 for pair in pairs):
            raise ValueError("Input should be an object, or a list of pairs of a token id and its bias")
        if not all(re.fullmatch(r"-?[0-9]{1,10}", str(token)) for token, _ in pairs):
            raise ValueError("Its keys must be token ids")
        return {str(token): -100 if bias is False else bias for token, bias in pairs}

    def _sampled(self, dialect: str, constraint: Constraint | None = None, **payload: Any) -> GenerateJob:
        """`constraint` is from a field that only this dialect has. `payload` beats what the shared fields give."""
        values = {name: getattr(self, name) for name in Sampling.__struct_fields__}
        values["logit_bias"] = {int(token): bias for token, bias in self.logit_bias.items()}
        if not self.do_sample and self.temperature is None:
            values["temperature"] = 0
        kept = self.truncate_prompt_tokens
        by_turns = Truncation("messages") if self.truncation in ("auto", True) else None
        shared = self.model_dump(include={"n", "stop_token_ids", "ignore_eos"}) | {
            "max_tokens": self._limit(),
            "sampling": Sampling(**values),
            "stop": self.stop + self.stop_sequences,
            "constraint": self.constraint(constraint) if self.model_fields_set & _CONSTRAINTS else constraint,
            "template_options": self.template_options(),
            "truncation": Truncation("tokens", kept if kept > 0 else None) if kept else by_turns,
        }
        return self._job(dialect, self.seed, **shared | payload)

    def _limit(self) -> int | None:
        name = next((name for name in _LIMITS if name in self.model_fields_set), "max_new_tokens")
        limit: int | None = getattr(self, name)
        return LARGEST_INT if limit is not None and limit < 0 else limit

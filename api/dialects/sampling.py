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
    enabled: bool | None = Field(None, exclude=True)


class Thinking(Schema):
    type: str = Field("", description="enabled, adaptive or disabled: the template is told whether to think.")


class TemplateFields(Schema):
    """Those that tell a chat template how much to think."""

    reasoning_effort: str | None = None
    reasoning: Reasoning = Reasoning()
    thinking: Thinking = Thinking()
    output_config: OutputConfig = OutputConfig()
    enable_thinking: bool | None = None
    chat_template_kwargs: dict[str, Any] = Field(
        {},
        validation_alias=AliasChoices("chat_template_kwargs", "chat_template_args"),
        description="Variables for the model's chat template.",
    )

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
    max_completion_tokens: Count | None = Field(None, ge=1, description="Unset: until the context is full.")
    max_tokens: Count | None = Field(None, ge=1, description="Another name for max_completion_tokens.")
    max_output_tokens: Count | None = Field(None, ge=1)
    max_new_tokens: Count | None = Field(None, ge=0)
    n_predict: Count | None = Field(None, ge=-2, description="Below 0: until the context is full.")
    temperature: Temperature | None = None
    do_sample: bool = Field(True, description="False is greedy, unless a temperature is given.")
    top_p: Probability | None = None
    top_k: Count | None = Field(None, ge=-1, description="0 and -1 keep every token.")
    min_p: Probability | None = None
    frequency_penalty: float | None = Field(None, ge=-2, le=2)
    presence_penalty: float | None = Field(None, ge=-2, le=2)
    repetition_penalty: float | None = Field(
        None,
        ge=0.01,
        le=10,
        validation_alias=AliasChoices("repetition_penalty", "repeat_penalty"),
        description="Counts the prompt's tokens too.",
    )
    repetition_window: Count | None = Field(
        None,
        ge=-1,
        validation_alias=AliasChoices("repeat_last_n", "repetition_penalty_range"),
        description="Penalties count only this many of the last tokens. -1 counts all.",
    )
    logit_bias: dict[str, Annotated[float, Field(ge=-100, le=100)]] = Field({}, max_length=_MAX_BIASES, fail_fast=True)
    seed: Seed | None = Field(None, validation_alias=AliasChoices("seed", "random_seed"))
    n: int = Field(1, ge=1, le=128, validation_alias=AliasChoices("n", "n_cmpl"))
    stop: list[StopString] = Field([], max_length=64, description="A string, or a list of them.")
    stop_sequences: list[StopString] = Field([], max_length=64)
    stop_token_ids: list[Annotated[int, Field(ge=0, lt=2**31)]] = Field([], max_length=64)
    ignore_eos: bool = False
    truncate_prompt_tokens: Count | None = Field(
        None,
        ge=-1,
        validation_alias=AliasChoices("truncate_prompt_tokens", "truncate"),
        description="Keep only this many of the prompt's last tokens. -1 keeps as many as fit.",
    )
    truncation: str | bool = Field("disabled", description="auto drops the oldest turns to fit.")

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

"""A request's `options`. Those for loading a model, and those that Ollama does not know, are passed over."""

from typing import Annotated, Any

from pydantic import BeforeValidator, Field, field_validator

from api.dialects.base import LARGEST_INT, Probability, Schema, StopString
from shared.jobs import Sampling
from shared.models.facts import Facts

_USUAL_SAMPLING: dict[str, Any] = {"temperature": 0.8, "top_k": 40, "top_p": 0.9}
_USUAL_WINDOW = 64
_NO_PENALTIES = {"repetition_penalty": 1, "frequency_penalty": 0, "presence_penalty": 0}


def _as_integer(given: Any) -> object:
    """Ollama takes any number for an integer, and drops its fraction."""
    return int(max(-LARGEST_INT, min(given, LARGEST_INT))) if type(given) in (int, float) else given


Integer = Annotated[int, BeforeValidator(_as_integer)]


class OllamaContextOptions(Schema):
    num_ctx: Integer = 0
    """The most tokens that the input keeps. Unset: the model's context."""

    @property
    def context_length(self) -> int | None:
        return self.num_ctx if self.num_ctx > 0 else None


class OllamaOptions(OllamaContextOptions):
    num_predict: Integer | None = None
    """The most tokens to generate. Below 0: until the context is full."""
    temperature: float | None = Field(None, ge=0, le=100)
    """Higher values make the reply more random, and 0 always takes the likeliest token. Unset: 0.8, unless the model
    has sampling defaults of its own."""
    top_k: Integer | None = None
    """Draw only from this many of the likeliest tokens. 0 or less keeps them all. Unset: 40, unless the model has
    sampling defaults of its own."""
    top_p: Probability | None = None
    """Draw only from the likeliest tokens whose probabilities add up to this. Unset: 0.9, unless the model has sampling
    defaults of its own."""
    min_p: Probability | None = None
    """Leave out tokens that are less likely than this share of the likeliest."""
    typical_p: float = 1
    """Not supported: a value below 1 gets a 400, and others have no effect."""
    repeat_penalty: float | None = Field(None, ge=0.01, le=10)
    """Above 1, recent tokens become less likely."""
    repeat_last_n: Integer | None = Field(None, ge=-1)
    """The penalties count only this many of the last tokens. -1 counts all. Unset: 64, if the engine can."""
    presence_penalty: float | None = Field(None, ge=-2, le=2)
    """Above 0, a token becomes less likely once the reply has it."""
    frequency_penalty: float | None = Field(None, ge=-2, le=2)
    """Above 0, a token becomes less likely each time that the reply has it."""
    seed: int = Field(-1, ge=-(2**63), lt=2**64)
    """The same request with the same seed makes the same random draws. Below 0: a random one."""
    stop: list[StopString] = Field([], max_length=64)
    """End the reply at this text, or at any of a list. The text itself is not sent."""

    @field_validator("typical_p")
    @classmethod
    def _asks_for_nothing(cls, given: float) -> float:
        if given < 1:
            raise ValueError("Baton does not support this, as it was set")
        return given

    @field_validator("stop", mode="before", json_schema_input_type=StopString | list[StopString])
    @classmethod
    def _as_list(cls, stop: object) -> object:
        return [stop] if isinstance(stop, str) else stop

    @property
    def max_tokens(self) -> int | None:
        return LARGEST_INT if self.num_predict is not None and self.num_predict < 0 else self.num_predict

    def sampling(self, model: Facts | None) -> Sampling:
        """Ollama's defaults fill the gaps, if the model is known to have none of its own for drawing tokens."""
        given = self.model_dump(include={"temperature", "top_p", "min_p", "presence_penalty", "frequency_penalty"})
        given |= {"top_k": self.top_k and max(self.top_k, 0), "repetition_penalty": self.repeat_penalty}
        values = {name: value for name, value in given.items() if value is not None}
        if model and model.defaults.keys().isdisjoint([*_USUAL_SAMPLING, "min_p"]):
            values = _USUAL_SAMPLING | values
        # Some workers cannot take a job that has a window, so it is set only where it makes a difference.
        in_effect = (model.defaults if model else {}) | values
        if any(in_effect.get(name, none) != none for name, none in _NO_PENALTIES.items()):
            usual = _USUAL_WINDOW if model and model.has_repetition_window else None
            values["repetition_window"] = usual if self.repeat_last_n is None else self.repeat_last_n
        return Sampling(**values)

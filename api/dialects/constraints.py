"""The fields that hold a reply to a schema or a grammar, in the spellings of every server."""

from typing import Annotated, Any, Literal

from pydantic import BeforeValidator, ConfigDict, Field, field_validator
from pydantic_core import from_json

from api.dialects.base import JsonSchema, Schema, json_constraint, refusal
from shared.jobs import Constraint

_ANY_OBJECT = {"type": "object"}
_WRAPPER_FIELDS = {"name", "description", "strict", "schema"}

Choices = Annotated[list[str], Field(min_length=1, max_length=4096)]
SchemaOrItsText = Annotated[
    dict[str, Any], BeforeValidator(lambda given: from_json(given) if isinstance(given, str) else given)
]


def unwrapped(given: dict[str, Any]) -> dict[str, Any]:
    """OpenAI wraps a schema with its name. Other servers' clients put the schema itself in that place."""
    is_wrapper = "schema" in given or given.keys() <= _WRAPPER_FIELDS
    return given if is_wrapper else {"schema": given}


class ResponseFormat(Schema):
    type: Literal["text", "json_object", "json_schema", "json", "regex"] = "text"
    """`text` is free, `json_object` and `json` are any JSON object unless a schema is given, `json_schema` needs a
    schema, and `regex` needs a `value`."""
    json_schema: JsonSchema | None = None
    """The schema, wrapped as OpenAI has it, or bare."""
    schema_: SchemaOrItsText | None = Field(None, alias="schema")
    """llama.cpp's place for the schema."""
    value: dict[str, Any] | str | None = None
    """TGI's place for the schema or the expression."""

    @field_validator("json_schema", mode="before", json_schema_input_type=JsonSchema)
    @classmethod
    def _wrap(cls, given: object) -> object:
        return unwrapped(given) if isinstance(given, dict) else given

    def constraint(self, field: str) -> Constraint | None:
        if self.type == "regex":
            if not isinstance(self.value, str):
                raise refusal(f"{field}.value", "Input should be a regular expression")
            return Constraint(field, "regex", self.value)
        schema = self._schema(field)
        if schema and "type" in self.model_fields_set and self.type == "text":
            raise refusal(f"{field}.type", "A schema is given, which text does not take")
        if schema is None and self.type == "json_schema":
            raise refusal(f"{field}.json_schema", "Field required")
        if schema is None or (self.type == "text" and not schema):
            return json_constraint(field, self.type, {})
        return Constraint(field, "json", schema if schema or self.type == "json_schema" else _ANY_OBJECT)

    def _schema(self, field: str) -> dict[str, Any] | None:
        if self.value is None:
            return self.json_schema.schema_ if self.json_schema and self.schema_ is None else self.schema_
        try:
            value = from_json(self.value) if isinstance(self.value, str) else self.value
        except ValueError:
            value = None
        schema = unwrapped(value).get("schema", {}) if isinstance(value, dict) else None
        if not isinstance(schema, dict):
            raise refusal(f"{field}.value", "Input should be a JSON schema")
        return schema


class StructuredOutputs(Schema):
    model_config = ConfigDict(extra="forbid")

    json_: SchemaOrItsText | None = Field(None, alias="json")
    """A JSON Schema that the reply must fit, as an object or as text."""
    json_object: bool = False
    """The reply must be a JSON object."""
    regex: str | None = None
    """A regular expression that the whole reply must match."""
    choice: Choices | None = None
    """The reply must be one of these texts."""
    grammar: str | None = None
    """A grammar that the reply must follow, in GBNF or Lark."""


class OutputConfig(Schema):
    format: ResponseFormat | None = None
    """Hold the reply to JSON, a schema or a regular expression."""
    effort: str | None = None
    """How much to think, as `reasoning_effort`."""


class ConstraintFields(Schema):
    response_format: ResponseFormat = ResponseFormat()
    """Hold the reply to JSON, a schema or a regular expression. A reply can have only one constraint, whichever field
    gives it."""
    output_config: OutputConfig = OutputConfig()
    output_format: ResponseFormat | None = None
    """The older place of `output_config.format`."""
    structured_outputs: StructuredOutputs = StructuredOutputs()
    """vLLM's place for a constraint on the reply."""
    json_schema: SchemaOrItsText | None = None
    """A JSON Schema that the reply must fit, as an object or as text."""
    grammar: str | ResponseFormat | None = None
    """A grammar that the reply must follow, in GBNF or Lark; or TGI's object with a `type` and a `value`."""
    regex: str | None = None
    """A regular expression that the whole reply must match."""
    ebnf: str | None = None
    """SGLang's name for `grammar`."""
    guided_json: SchemaOrItsText | None = None
    """vLLM's older name for `json_schema`."""
    guided_regex: str | None = None
    """vLLM's older name for `regex`."""
    guided_choice: Choices | None = None
    """The reply must be one of these texts."""
    guided_grammar: str | None = None
    """vLLM's older name for `grammar`."""

    @field_validator("json_schema", mode="before", json_schema_input_type=dict[str, Any] | str)
    @classmethod
    def _empty_is_absent(cls, given: object) -> object:
        return None if given == "" else given

    def _own_schema(self) -> dict[str, Any] | None:
        schema = self.json_schema and unwrapped(self.json_schema).get("schema", {})
        if self.json_schema and not isinstance(schema, dict):
            raise refusal("json_schema.schema", "Input should be a JSON schema")
        return schema

    def constraint(self, own: Constraint | None = None) -> Constraint | None:
        """`own` is from a field that only this dialect has."""
        outputs, grammar, anthropic = self.structured_outputs, self.grammar, self.output_config.format
        every = [
            own,
            self.response_format.constraint("response_format"),
            anthropic and anthropic.constraint("output_config.format"),
            None if anthropic else self.output_format and self.output_format.constraint("output_format"),
            Constraint("structured_outputs.json", "json", outputs.json_),
            Constraint("structured_outputs.json_object", "json", _ANY_OBJECT if outputs.json_object else None),
            Constraint("structured_outputs.regex", "regex", outputs.regex),
            Constraint("structured_outputs.choice", "choice", outputs.choice),
            Constraint("structured_outputs.grammar", "grammar", outputs.grammar),
            Constraint("json_schema", "json", self._own_schema()),
            grammar.constraint("grammar")
            if isinstance(grammar, ResponseFormat)
            else Constraint("grammar", "grammar", grammar or None),
            Constraint("regex", "regex", self.regex or None),
            Constraint("ebnf", "grammar", self.ebnf or None),
            Constraint("guided_json", "json", self.guided_json),
            Constraint("guided_regex", "regex", self.guided_regex),
            Constraint("guided_choice", "choice", self.guided_choice),
            Constraint("guided_grammar", "grammar", self.guided_grammar or None),
        ]
        given = [one for one in every if one and one.value is not None]
        # llama.cpp's clients ask for JSON in one field and give its schema in another.
        if any(one.kind == "json" and one.value != _ANY_OBJECT for one in given):
            given = [one for one in given if one.value != _ANY_OBJECT]
        for other in given[1:]:
            if (other.kind, other.value) != (given[0].kind, given[0].value):
                raise refusal(other.field, f"A reply can have one constraint, and {given[0].field} gives another")
        return given[0] if given else None

"""What a request asks of its output, in each of the spellings that clients use."""

from typing import Any, Literal

import msgspec
from msgspec import Struct

from oarlock.server.errors import BadRequest

Kind = Literal["json", "regex", "choice", "grammar", "structural_tag", "tools"]
Schema = dict[str, Any] | bool | str


class Constraint(Struct, frozen=True):
    """Checked only for its form: whatever costs more is done in a helper."""

    kind: Kind
    source: str  # JSON, except for a regex or a grammar
    param: str  # the field that it came from
    whitespace_pattern: str | None = None
    reasoning: Literal["open", "possible"] | None = None  # where the prompt leaves the model
    closes_objects: bool = False  # to keys that their `properties` do not list


class StructuredOutputsParams(Struct, kw_only=True):
    """Set exactly one of the first six."""

    json: Schema | None = None
    regex: str | None = None
    choice: list[str] | None = None
    grammar: str | None = None
    json_object: bool | None = None
    structural_tag: str | None = None
    whitespace_pattern: str | None = None
    disable_additional_properties: bool | None = None
    disable_any_whitespace: bool | None = None  # whitespace is fixed anyway, without a pattern


class JsonSchemaFormat(Struct, kw_only=True):
    schema: Schema


class ResponseFormat(Struct, kw_only=True):
    type: Literal["text", "json_object", "json_schema", "structural_tag"]
    json_schema: JsonSchemaFormat | None = None
    schema: Schema | None = None  # where clients of llama.cpp put it, with json_object
    structures: list[dict[str, Any]] | None = None
    triggers: list[str] | None = None


class ConstraintFields(Struct, kw_only=True):
    response_format: ResponseFormat | None = None
    structured_outputs: StructuredOutputsParams | None = None
    guided_json: Schema | None = None
    guided_regex: str | None = None
    guided_choice: list[str] | None = None
    guided_grammar: str | None = None
    guided_whitespace_pattern: str | None = None
    guided_decoding_backend: str | None = None  # any is accepted, and llguidance does the work


ANY_OBJECT = {"type": "object"}


def read_constraint(fields: ConstraintFields) -> Constraint | None:
    options = fields.structured_outputs or StructuredOutputsParams()
    candidates: list[tuple[str, Kind, object]] = [
        ("response_format", *_read_response_format(fields.response_format)),
        ("structured_outputs.json", "json", options.json),
        ("structured_outputs.regex", "regex", options.regex),
        ("structured_outputs.choice", "choice", options.choice),
        ("structured_outputs.grammar", "grammar", options.grammar),
        ("structured_outputs.json_object", "json", ANY_OBJECT if options.json_object else None),
        ("structured_outputs.structural_tag", "structural_tag", options.structural_tag),
        ("guided_json", "json", fields.guided_json),
        ("guided_regex", "regex", fields.guided_regex),
        ("guided_choice", "choice", fields.guided_choice),
        ("guided_grammar", "grammar", fields.guided_grammar),
    ]
    given = [candidate for candidate in candidates if candidate[2] is not None]
    if not given:
        if fields.structured_outputs is None:
            return None
        raise BadRequest(
            "`structured_outputs` needs one of json, regex, choice, grammar, json_object and structural_tag.",
            "structured_outputs",
        )
    if any(kind == "json" and value is not ANY_OBJECT for _, kind, value in given):
        given = [one for one in given if one[2] is not ANY_OBJECT]  # JSON mode, with its schema beside it
    param, kind, value = given[0]
    for other_param, *other in given[1:]:
        if other != [kind, value]:  # clients that serve several servers repeat one constraint
            raise BadRequest(
                f"Only one constraint is allowed: got `{param}` and `{other_param}`.", other_param
            )
    if value == []:
        raise BadRequest(f"`{param}` must not be empty.", param)
    whitespace_pattern = options.whitespace_pattern or fields.guided_whitespace_pattern
    source = value if isinstance(value, str) else to_json(value, param)
    return Constraint(
        kind, source, param, whitespace_pattern, closes_objects=bool(options.disable_additional_properties)
    )


def to_json(value: object, param: str) -> str:
    try:
        return msgspec.json.encode(value).decode()
    except (TypeError, ValueError, RecursionError) as error:  # `LLM` passes any Python value
        raise BadRequest(f"`{param}` is not JSON: {error}", param) from None


def _read_response_format(form: ResponseFormat | None) -> tuple[Kind, object]:
    if form is None or form.type == "text":
        return "json", None
    if form.type == "json_object":
        return "json", ANY_OBJECT if form.schema is None else form.schema
    if form.type == "structural_tag":
        if form.structures is None:
            raise BadRequest(
                "A structural tag needs `structures`; `format` is not implemented.", "response_format"
            )
        return "structural_tag", {"structures": form.structures, "triggers": form.triggers}
    if form.json_schema is None:
        raise BadRequest("A `response_format` of type json_schema needs `json_schema`.", "response_format")
    return "json", form.json_schema.schema

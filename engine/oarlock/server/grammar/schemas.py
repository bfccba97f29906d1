"""Respells what pydantic, zod and OpenAPI write into the part of JSON Schema that llguidance takes."""

from typing import Any

# Any other format is only an annotation, as JSON Schema has it.
ENFORCED_FORMATS = (
    *("date", "date-time", "duration", "time"),
    *("email", "hostname", "ipv4", "ipv6", "uri", "uuid"),
)
MAX_BOUND = 9 * 10**18  # the limits of int64 and float64, which generators spell out, overflow llguidance

_HOLD_SCHEMAS = ("additionalItems", "additionalProperties", "allOf", "anyOf", "items", "oneOf", "prefixItems")
_HOLD_NAMED_SCHEMAS = ("$defs", "definitions", "patternProperties", "properties")
_RULE_OUT_NOTHING = [("uniqueItems", False), ("propertyNames", {"type": "string"})]
_RULE_OUT_NOTHING += [("properties", None), ("required", None)]  # as Go writes empty ones


def respell(schema: Any, closes_objects: bool) -> Any:
    """Every text that fits the result fits the schema. What is malformed is left for llguidance to name."""
    if isinstance(schema, list):
        return [respell(item, closes_objects) for item in schema]
    if not isinstance(schema, dict):
        return schema
    if schema.get("not") == {}:
        return False
    result = {}
    for keyword, value in schema.items():
        if (keyword, value) in _RULE_OUT_NOTHING or (keyword == "format" and value not in ENFORCED_FORMATS):
            continue
        if keyword in _HOLD_SCHEMAS:
            value = respell(value, closes_objects)
        elif keyword in _HOLD_NAMED_SCHEMAS and isinstance(value, dict):
            value = {name: respell(item, closes_objects) for name, item in value.items()}
        elif keyword in ("maximum", "exclusiveMaximum") and isinstance(value, int | float):
            value = min(value, MAX_BOUND)
        elif keyword in ("minimum", "exclusiveMinimum") and isinstance(value, int | float):
            value = max(value, -MAX_BOUND)
        result[keyword] = value
    if closes_objects and result.keys() & {"properties", "patternProperties"}:
        result.setdefault("additionalProperties", False)
    match result:
        case {"discriminator": {"propertyName": str(tag)}, "oneOf": list(options)}:
            # A tag with a default is optional, and then nothing would tell the options apart.
            result["oneOf"] = [{"allOf": [option, {"required": [tag]}]} for option in options]
    return result

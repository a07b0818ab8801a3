"""The model file's JSON Schema, for editors. Rules that span keys are left to `aviary check`."""

from typing import Any

from pydantic.json_schema import GenerateJsonSchema

from aviary.config.schema import ModelConfig

# Pydantic leaves its own names on a bound that follows a validator.
_BOUNDS = {"ge": "minimum", "gt": "exclusiveMinimum", "le": "maximum", "lt": "exclusiveMaximum"}
_NULL = {"type": "null"}


def model_file_schema() -> dict[str, Any]:
    schema: dict[str, Any] = _with_standard_bounds(ModelConfig.model_json_schema())
    sections = schema["$defs"]
    stops = sections["GenerationConfig"]["properties"]
    stops["stopping_sequences"] = {"anyOf": [stops["stopping_sequences"], {"type": "string"}]}
    for section in (schema, *sections.values()):
        required = section.get("required", ())
        section["properties"] = {
            name: _tidy(key, is_required=name in required) for name, key in section["properties"].items()
        }
    return {"$schema": GenerateJsonSchema.schema_dialect} | schema | {"title": "Aviary model file"}


def _with_standard_bounds(node: Any) -> Any:
    if isinstance(node, list):
        return [_with_standard_bounds(item) for item in node]
    if isinstance(node, dict):
        return {_BOUNDS.get(name, name): _with_standard_bounds(value) for name, value in node.items()}
    return node


def _tidy(key: dict[str, Any], *, is_required: bool) -> dict[str, Any]:
    """A null is the same as a key left out, and a section's default is its keys' defaults."""
    rule = {name: value for name, value in key.items() if name not in ("title", "default")}
    if is_required:
        return rule
    choices = [choice for choice in rule.get("anyOf", [rule]) if choice != _NULL]
    default = {"default": key["default"]} if isinstance(key.get("default"), str | int | float) else {}
    return {"anyOf": [*choices, _NULL]} | default

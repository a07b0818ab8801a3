"""The model file's JSON Schema, for editors. Rules that span keys are left to `aviary check`."""

from collections.abc import Iterator
from importlib.resources import files
from typing import Any

import yaml
from pydantic.json_schema import GenerateJsonSchema

from aviary.config.schema import ModelConfig

# Pydantic leaves its own names on a bound that follows a validator.
_BOUNDS = {"ge": "minimum", "gt": "exclusiveMinimum", "le": "maximum", "lt": "exclusiveMaximum"}
_NULL = {"type": "null"}


def model_file_schema() -> dict[str, Any]:
    """Return the model file's JSON Schema, with the descriptions from descriptions.yaml."""
    schema: dict[str, Any] = _with_standard_bounds(ModelConfig.model_json_schema())
    sections = schema["$defs"]
    stops = sections["GenerationConfig"]["properties"]
    stops["stopping_sequences"] = {"anyOf": [stops["stopping_sequences"], {"type": "string"}]}
    for section in (schema, *sections.values()):
        required = section.get("required", ())
        section["properties"] = {
            name: _tidy(key, is_required=name in required) for name, key in section["properties"].items()
        }
    descriptions = yaml.safe_load((files("aviary.config") / "descriptions.yaml").read_bytes())
    for path, section in walk_sections(schema):
        for name, text in descriptions.get(path, {}).items():
            section["properties"][name]["description"] = text
    return {"$schema": GenerateJsonSchema.schema_dialect} | schema | {"title": "Aviary model file"}


def walk_sections(schema: dict[str, Any]) -> Iterator[tuple[str, dict[str, Any]]]:
    """Yield a JSON Schema's root and each object schema nested in it, as (dotted key path, schema).

    One that several keys share comes once, under the first.
    """
    unseen = dict(schema["$defs"])

    def walk(path: str, section: dict[str, Any]) -> Iterator[tuple[str, dict[str, Any]]]:
        """Yield (dotted key path, schema) for an object schema, and then for the unvisited ones within it."""
        yield path, section
        for name, key in section["properties"].items():
            if inner := unseen.pop(section_named_by(key), None):
                yield from walk(f"{path}.{name}".removeprefix("."), inner)

    return walk("", schema)


def section_named_by(key: dict[str, Any]) -> str | None:
    """Return the name in `$defs` of the section that a key's schema holds, alone or in a list, or None."""
    choices = (choice.get("items", choice) for choice in key.get("anyOf", [key]))
    return next((choice["$ref"].rpartition("/")[2] for choice in choices if "$ref" in choice), None)


def _with_standard_bounds(node: Any) -> Any:
    """Rename pydantic's ge, gt, le and lt to JSON Schema's keywords, at any depth."""
    if isinstance(node, list):
        return [_with_standard_bounds(item) for item in node]
    if isinstance(node, dict):
        return {_BOUNDS.get(name, name): _with_standard_bounds(value) for name, value in node.items()}
    return node


def _tidy(key: dict[str, Any], *, is_required: bool) -> dict[str, Any]:
    """Simplify one key's schema: drop its title and any section default, and let an optional key be null.

    A null is the same as a key left out, and a section's default is its keys' defaults.
    """
    rule = {name: value for name, value in key.items() if name not in ("title", "default")}
    if is_required:
        return rule
    choices = [choice for choice in rule.get("anyOf", [rule]) if choice != _NULL]
    default = {"default": key["default"]} if isinstance(key.get("default"), str | int | float) else {}
    return {"anyOf": [*choices, _NULL]} | default

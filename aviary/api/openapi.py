"""Adds the parameters' meanings, from parameters.yaml, to the OpenAPI description."""

from collections.abc import Iterator
from functools import cache
from importlib.resources import files
from typing import Any

import yaml
from fastapi import FastAPI

Schema = dict[str, Any]


class DescribedApp(FastAPI):
    """Serves an OpenAPI document in which the request parameters have their descriptions."""

    def openapi(self) -> Schema:
        """Return FastAPI's OpenAPI document, with the descriptions from parameters.yaml added."""
        document = super().openapi()
        for group in read_parameter_groups().values():
            for _, body in find_bodies(document, group):
                for name in body["properties"].keys() & group["parameters"].keys():
                    body["properties"][name]["description"] = group["parameters"][name]
        return document


@cache
def read_parameter_groups() -> dict[str, dict[str, Any]]:
    """Load parameters.yaml, which maps each group's title to its routes and parameter descriptions."""
    groups: dict[str, dict[str, Any]] = yaml.safe_load((files("aviary.api") / "parameters.yaml").read_bytes())
    return groups


def find_bodies(document: Schema, group: dict[str, Any]) -> Iterator[tuple[str, Schema]]:
    """Yield each route of a parameters.yaml group, with the OpenAPI schema that holds its parameters."""

    def resolve(reference: Schema) -> Schema:
        """Return the schema that a `$ref` points to."""
        schema: Schema = document["components"]["schemas"][reference["$ref"].rpartition("/")[2]]
        return schema

    for route in group["routes"]:
        content = document["paths"][route]["post"]["requestBody"]["content"]
        body = resolve(content["application/json"]["schema"])
        yield route, resolve(body["properties"][group["within"]]) if "within" in group else body

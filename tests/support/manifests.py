"""Prints and reads Kubernetes manifests."""

import json

import yaml
from typer.testing import CliRunner

from aviary.cli.main import app


def print_manifest(*models, flags=(), status=0):
    """A model is a path or the contents of a file."""
    texts = [json.dumps(model) if isinstance(model, dict) else str(model) for model in models]
    arguments = [part for text in texts for part in ("--model", text)]
    result = CliRunner().invoke(app, ["deploy", "kuberay", *arguments, *flags], catch_exceptions=False)
    assert result.exit_code == status, result.output
    return result


def documents(text):
    return list(yaml.safe_load_all(text))


def ray_service(text):
    return next(each for each in documents(text) if each["kind"] == "RayService")["spec"]


def find_all(node, key):
    """Every value of this key, however deep."""
    if isinstance(node, dict):
        if key in node:
            yield node[key]
        node = list(node.values())
    if isinstance(node, list):
        for child in node:
            yield from find_all(child, key)

"""Writes the pages of docs/reference, from the commands, the model file's schema, OpenAPI and the metrics."""

import json
from collections import defaultdict
from tempfile import TemporaryDirectory
from typing import Literal, get_args, get_origin
from unittest.mock import Mock

import typer.main

from aviary import errors
from aviary.api.anthropic.body import MessagesBody
from aviary.api.app import create_app
from aviary.api.openai.chat import ChatBody
from aviary.api.openai.completions import LegacyBody
from aviary.api.openai.embeddings import EmbeddingBody
from aviary.api.openapi import find_bodies, read_parameter_groups
from aviary.api.responses.body import ResponsesBody
from aviary.api.tasks.rerank import RerankBody
from aviary.cli.main import app
from aviary.config.json_schema import model_file_schema, section_named_by, walk_sections
from aviary.config.service import ServiceConfig
from aviary.service.metrics import METRICS

BODIES = {
    "chat": ChatBody,
    "completions": LegacyBody,
    "responses": ResponsesBody,
    "messages": MessagesBody,
    "embeddings": EmbeddingBody,
    "rerank": RerankBody,
}
_RAISE_HTTP_ERRORS = ("aviary.errors", "aviary.api", "aviary.storage")


def _page(title, source, introduction, *blocks):
    note = f"<!-- `make generated` writes this page from {source}. -->"
    return "\n\n".join([f"# {title}", note, introduction, *filter(None, blocks)]) + "\n"


def _cell(text):
    """Put a text on one line. Outside code, `<` would start a tag."""
    parts = " ".join(str(text).split()).replace("|", "\\|").split("`")
    return "`".join(part if at % 2 else part.replace("<", "&lt;") for at, part in enumerate(parts))


def _table(header, rows):
    lines = [f"| {' | '.join(map(_cell, row))} |" for row in (header, *rows)]
    return "\n".join([lines[0], "|---" * len(header) + "|", *lines[1:]]) if lines[1:] else ""


def _code(names):
    return ", ".join(f"`{name}`" for name in names)


def _flag_row(flag):
    names = [*flag.opts, *flag.secondary_opts] if flag.param_type_name == "option" else [flag.name.upper()]
    has_default = flag.default not in (None, False, "", ())
    default = "Required" if flag.required else f"`{flag.default}`" if has_default else ""
    kind = flag.type_descriptor.annotation
    choices = f"One of {_code(get_args(kind))}." if get_origin(kind) is Literal else ""
    variables = [flag.envvar] if isinstance(flag.envvar, str) else flag.envvar
    also = f"Also {_code(variables)}." if variables else ""
    return _code(names), default, f"{flag.help or ''} {choices} {also}"


def _describe_commands(words, group):
    for name, command in group.commands.items():
        if hasattr(command, "commands"):
            yield from _describe_commands([*words, name], command)
        elif name != "serve" and not command.hidden:  # That is `run` again.
            flags = [each for each in command.params if not getattr(each, "hidden", False)]
            yield f"## {' '.join([*words, name])}"
            yield _cell(command.help)
            yield _table(("Flag", "Default", "Meaning"), map(_flag_row, flags))


def commands_page():
    introduction = "`aviary serve` is `aviary run`. `aviary --install-completion` sets up your shell."
    commands = _describe_commands(["aviary"], typer.main.get_command(app))
    return _page("Commands and flags", "the commands' help", introduction, *commands)


def _default(key, is_required):
    """Return the schema's default, unless the description words one that is computed."""
    if is_required:
        return "Required"
    default = key.get("default")
    if not isinstance(default, str | int | float) or default == "" or "By default" in key["description"]:
        return ""
    return f"`{default if isinstance(default, str) else json.dumps(default)}`"


def _meaning(key):
    first, *others = (choice for choice in key.get("anyOf", [key]) if choice.get("type") != "null")
    is_enum = "enum" in first and not others
    return f"One of {_code(first['enum'])}. {key['description']}" if is_enum else key["description"]


def model_file_page():
    sections, blocks, introductions = dict(walk_sections(model_file_schema())), [], {}
    for path, section in sections.items():
        rows = []
        for name, key in section["properties"].items():
            inner = f"{path}.{name}".removeprefix(".")
            assert "description" in key, f"describe {inner} in aviary/config/descriptions.yaml"
            if section_named_by(key) and inner in sections:
                introductions[inner] = _cell(key["description"])
            else:
                rows.append((f"`{name}`", _default(key, name in section.get("required", ())), _meaning(key)))
        if path:
            blocks += [
                f"{'###' if '.' in path else '##'} `{path.partition('.')[2] or path}`",
                introductions[path],
            ]
        blocks.append(_table(("Key", "Default", "Meaning"), rows))
    introduction = (
        "These are all the keys of a [model file](../models.md#model-files). The first table has the top "
        "level's, and each heading names a section."
    )
    return _page("Model file keys", "aviary/config/descriptions.yaml and the schema", introduction, *blocks)


def openapi_document():
    with TemporaryDirectory() as state:
        service = ServiceConfig(state=state, admin_digest=b"turns the admin routes on")
        return create_app(Mock(), service).openapi()


def _route_rows(document):
    for path, operations in document["paths"].items():
        for method, operation in operations.items():
            query = [each["name"] for each in operation.get("parameters", ()) if each["in"] == "query"]
            does = operation.get("description", f"{operation['summary'].capitalize()}.").partition("\n\n")[0]
            yield f"`{method.upper()} {path}`", does, _code(query)


def _parameter_table(document, group):
    bodies, rows = dict(find_bodies(document, group)), []
    for name in group["parameters"]:
        found = {route: body for route, body in bodies.items() if name in body["properties"]}
        assert found, f"no route takes {name}; remove it from aviary/api/parameters.yaml"
        routes = "All" if found == bodies else ", ".join(route.split("/")[2] for route in found)
        keys = [(body["properties"][name], name in body.get("required", ())) for body in found.values()]
        default, *other_defaults = {_default(key, is_required) for key, is_required in keys}
        rows.append((f"`{name}`", routes, "" if other_defaults else default, _meaning(keys[0][0])))
    return _table(("Parameter", "Routes", "Default", "Meaning"), rows)


def _unhonoured_rows():
    routes = defaultdict(list)
    for route, body in BODIES.items():
        for name in body.IGNORED:
            routes[name, "Ignored."].append(route)
        for name, refusal in body.REFUSED.items():
            routes[name, f"Refused: {refusal.reason}."].append(route)
    return [(f"`{name}`", ", ".join(where), what) for (name, what), where in sorted(routes.items())]


def _error_rows():
    kinds, codes = [errors.AviaryError], defaultdict(set)
    for kind in kinds:
        kinds += [each for each in kind.__subclasses__() if each.__module__.startswith(_RAISE_HTTP_ERRORS)]
        if kind.code:
            codes[int(kind.status)].add(kind.code)
    return [(status, _code(sorted(names))) for status, names in sorted(codes.items())]


def http_page():
    document, blocks = openapi_document(), []
    for title, group in read_parameter_groups().items():
        blocks += [f"### {title}", f"For {_code(group['routes'])}.", _parameter_table(document, group)]
    return _page(
        "Routes and parameters",
        "the OpenAPI description and aviary/api/parameters.yaml",
        "A service's `/openapi.json` has the types and bounds. [The HTTP API](../api.md) has the rules.",
        "## Routes",
        _table(("Route", "Does", "Query"), _route_rows(document)),
        "## Parameters",
        *blocks,
        "### Ignored or refused",
        _table(("Parameter", "Routes", "What happens"), _unhonoured_rows()),
        "## Errors",
        _table(("Status", "Codes"), _error_rows()),
    )


def _metric_row(metric):
    labels = filter(None, ("model_id" if metric.is_by_model else "", metric.label))
    name = f"{metric.name}_total" if metric.kind == "counter" else metric.name
    return f"`{name}`", metric.kind, _code(labels), metric.help


def metrics_page():
    introduction = (
        "`GET /metrics` gives these. [Monitoring](../monitoring.md#metrics) says how they are counted."
    )
    table = _table(("Metric", "Type", "Labels", "Meaning"), map(_metric_row, METRICS))
    return _page("Metrics", "aviary/service/metrics.py", introduction, table)

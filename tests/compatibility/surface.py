"""What programs may rely on, as one line for each fact. It works with any release's package."""

import importlib
import inspect
import re

import typer.main

from aviary.cli.main import app as commands
from aviary.config.json_schema import model_file_schema

_PUBLIC_MODULES = ("aviary", "aviary.sdk", "aviary.batch", "aviary.backend", "aviary.errors")


def python_facts():
    for module in map(importlib.import_module, _PUBLIC_MODULES):
        defined = [name for name, each in vars(module).items() if inspect.getmodule(each) is module]
        for name in getattr(module, "__all__", defined):
            yield from _describe(f"python {module.__name__}.{name}", getattr(module, name))


def _describe(path, value):
    yield path
    if inspect.isclass(value):
        for base in value.__mro__[1:-1]:
            yield from [f"{path} is a {base.__name__}"] * (not base.__name__.startswith("_"))
            yield from (f"{path}.{name}" for name in getattr(base, "__annotations__", ()) if name[0] != "_")
        yield from (f"{path}.{name}" for name in getattr(value, "__annotations__", ()) if name[0] != "_")
        for name, member in inspect.getmembers(value, inspect.isfunction):
            is_special = name in ("__init__", "__enter__", "__exit__", "__iter__")
            if member.__module__.startswith("aviary") and (is_special or name[0] != "_"):
                yield from _describe(f"{path}.{name}", member)
    elif inspect.isfunction(value):
        required = []
        for position, each in enumerate(inspect.signature(value).parameters.values()):
            place = {
                each.POSITIONAL_OR_KEYWORD: f"{position}:",
                each.VAR_POSITIONAL: "*",
                each.VAR_KEYWORD: "**",
            }
            default = "" if each.default is each.empty else f"={each.default!r}"
            yield f"{path}({place.get(each.kind, '')}{each.name}{default})"
            required += [each.name] * (not default and "*" not in place.get(each.kind, ""))
        yield f"{path} requires ({', '.join(required)})"


def command_facts(command=None, path="command aviary"):
    command = command or typer.main.get_command(commands)
    yield f"{path} requires ({', '.join(each.opts[0] for each in command.params if each.required)})"
    for each in command.params:
        for flag in (*each.opts, *each.secondary_opts):
            yield f"{path} {flag}={each.default!r}"
        yield from [f"{path} {each.opts[0]} reads {each.envvar}"] * bool(each.envvar)
    for name, inner in getattr(command, "commands", {}).items():
        yield from command_facts(inner, f"{path} {name}")


def _keys(node, document, path, seen=()):
    if (reference := node.get("$ref")) and reference not in seen:
        target = document
        for part in reference.split("/")[1:]:
            target = target[part]
        yield from _keys(target, document, path, (*seen, reference))
    for inner in (*node.get("anyOf", ()), *node.get("oneOf", ()), *filter(None, [node.get("items")])):
        yield from _keys(inner, document, path, seen)
    for name, inner in node.get("properties", {}).items():
        yield f"{path}.{name}"
        yield from _keys(inner, document, f"{path}.{name}", seen)


def model_file_facts():
    return _keys(schema := model_file_schema(), schema, "yaml ")


def _fields(value, path):
    for item in value if isinstance(value, list) else ():
        yield from _fields(item, path)
    for name, inner in value.items() if isinstance(value, dict) else ():
        name = "ID" if path.endswith(".models") else name
        yield f"{path}.{name}"
        yield from _fields(inner, f"{path}.{name}")


def service_facts(http, status):
    """`status` is what `aviary status --json` prints."""
    document = http.get("/openapi.json").json()
    for path, methods in document["paths"].items():
        for method, operation in methods.items():
            yield (route := f"route {method.upper()} {path}")
            for body in operation.get("requestBody", {}).get("content", {}).values():
                yield from _keys(body.get("schema", {}), document, f"{route} body")
    yield from ["route GET /explorer"] * http.get("/explorer").is_success
    metrics = http.get("/metrics").text
    yield from (f"metric {found}" for found in re.findall(r"^# TYPE (.*)", metrics, re.MULTILINE))
    for name, labels in re.findall(r"^(\w+)\{(.*)\}", metrics, re.MULTILINE):
        yield from (f"metric {name} by {label}" for label in re.findall(r'(\w+)="', labels))
    yield from _fields(status, "status ")


def facts(http, status):
    return {*python_facts(), *command_facts(), *model_file_facts(), *service_facts(http, status)}

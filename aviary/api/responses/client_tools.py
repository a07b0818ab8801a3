"""OpenAI's built-in tools that the client runs. Its own models know them; ours are given a function each."""

from collections.abc import Callable
from typing import Any, NamedTuple

from aviary.api.openai.tools import object_schema, value_schema
from aviary.api.wire.encoding import Json


class ClientTool(NamedTuple):
    name: str  # The name of the function that the model sees.
    description: str
    parameters: Json
    call_type: str
    write_call: Callable[[Json], Json]  # Converts the function's arguments to its call item's fields.
    read_arguments: Callable[[Json], Any]  # Converts a call item back to the function's arguments.


def _without_defaults(fields: Any, *unwanted: str) -> Any:
    """Return a built-in tool call's `fields` without the `unwanted` keys and None or {} values."""
    if not isinstance(fields, dict):
        return fields
    return {key: value for key, value in fields.items() if value not in (None, {}) and key not in unwanted}


def _write_patch(arguments: Json) -> Json:
    """Convert `apply_patch` arguments to its call item's fields. Only a deletion has no diff."""
    if arguments.get("type") == "delete_file":
        return {"operation": _without_defaults(arguments, "diff")}
    return {"operation": arguments | {"diff": arguments.get("diff", "")}}


def _action(kind: str, **fields: Json) -> Json:
    """Return the JSON schema of one computer action, which requires all of `fields`."""
    return object_schema({"type": {"const": kind}} | fields) | {"additionalProperties": False}


_TEXT, _INTEGER = value_schema("string"), value_schema("integer")
_TEXTS, _POINT = value_schema("array", items=_TEXT), {"x": _INTEGER, "y": _INTEGER}
_TIMEOUT = {"timeout_ms": value_schema("integer", "How long to wait, in milliseconds.")}
_SCREEN_ACTION = {
    "anyOf": [
        _action("screenshot"),
        _action("click", button={"enum": ["left", "right", "wheel", "back", "forward"]}, **_POINT),
        _action("double_click", **_POINT, keys=_TEXTS),
        _action("move", **_POINT),
        _action("drag", path=value_schema("array", items=object_schema(_POINT))),
        _action("scroll", **_POINT, scroll_x=_INTEGER, scroll_y=_INTEGER),
        _action("keypress", keys=_TEXTS),
        _action("type", text=_TEXT),
        _action("wait"),
    ]
}
_SCREEN = "Use a computer's screen, mouse and keyboard. Places are in pixels. The result is a screenshot."

# By the tool's type.
CLIENT_TOOLS = {
    "shell": ClientTool(
        "shell",
        "Run shell commands one after another, and get their output.",
        object_schema(
            {"commands": _TEXTS | {"description": "Each is a whole command line."}},
            _TIMEOUT | {"max_output_length": value_schema("integer", "The most characters to return.")},
        ),
        "shell_call",
        lambda action: {
            "action": {"timeout_ms": None, "max_output_length": None} | action,
            "environment": None,
        },
        lambda item: _without_defaults(item["action"]),
    ),
    "local_shell": ClientTool(
        "local_shell",
        "Run one program, and get its output.",
        object_schema(
            {"command": _TEXTS | {"description": 'The program and its arguments, as in ["ls", "-l"].'}},
            _TIMEOUT
            | {"working_directory": _TEXT, "env": value_schema("object", additionalProperties=_TEXT)},
        ),
        "local_shell_call",
        lambda action: {"action": {"type": "exec", "env": {}} | action},
        lambda item: _without_defaults(item["action"], "type"),
    ),
    "apply_patch": ClientTool(
        "apply_patch",
        "Create, change or delete one file.",
        object_schema(
            {
                "type": value_schema("string", enum=["create_file", "update_file", "delete_file"]),
                "path": _TEXT,
            },
            {
                "diff": value_schema(
                    "string",
                    "To create: every line of the file, each after a +. To update: hunks that each begin "
                    "with a line @@, and have kept lines after a space, removed ones after a - and new ones "
                    "after a +.",
                )
            },
        ),
        "apply_patch_call",
        _write_patch,
        lambda item: _without_defaults(item["operation"]),
    ),
    "computer": ClientTool(
        "computer",
        _SCREEN,
        object_schema({"actions": value_schema("array", items=_SCREEN_ACTION, minItems=1)}),
        "computer_call",
        lambda arguments: arguments | {"pending_safety_checks": []},
        lambda item: {key: item[key] for key in ("action", "actions") if key in item},
    ),
    "tool_search": ClientTool(
        "tool_search",
        "Search for more tools. Those that are found can then be called.",
        object_schema({"query": _TEXT}),
        "tool_search_call",
        lambda arguments: {"arguments": arguments, "execution": "client"},
        lambda item: item.get("arguments") or {},
    ),
}
CLIENT_CALLS = {tool.call_type: tool for tool in CLIENT_TOOLS.values()}
CLIENT_TOOLS["computer_use_preview"] = CLIENT_TOOLS["computer"]._replace(
    parameters=object_schema({"action": _SCREEN_ACTION})
)

"""Anthropic's built-in tools that the client runs. Its models know them; ours are given a function each."""

from typing import NamedTuple

from aviary.api.openai.tools import object_schema, value_schema
from aviary.api.wire.encoding import Json


class ClientTool(NamedTuple):
    description: str
    parameters: Json


def _string_schema(description: str) -> Json:
    return value_schema("string", description)


def _integers(description: str, count: int) -> Json:
    """Return the JSON schema of an array of exactly `count` integers."""
    return value_schema("array", description, items={"type": "integer"}, minItems=count, maxItems=count)


def _one_of(words: str) -> Json:
    """Return the JSON schema of a string that is one of the space-separated `words`."""
    return value_schema("string", enum=words.split())


_PATH = {"path": _string_schema("The file or folder.")}
_EDITS = {
    "view_range": _integers("For view: the first and the last line, from 1. -1 is the file's last.", 2),
    "file_text": _string_schema("For create: the file's whole text."),
    "old_str": _string_schema("For str_replace: the text to replace, which must occur exactly once."),
    "new_str": _string_schema("For str_replace: the text to put in its place."),
    "insert_line": value_schema("integer", "For insert: the line after which to insert. 0 is the start."),
    "insert_text": _string_schema("For insert: the text to insert."),
}
_EDITOR = "View, create and edit text files."
# The first versions can undo, and take the text to insert in new_str.
_FIRST_EDITOR = ClientTool(
    _EDITOR,
    object_schema(
        {"command": _one_of("view create str_replace insert undo_edit")} | _PATH,
        {key: value for key, value in _EDITS.items() if key != "insert_text"}
        | {"new_str": _string_schema("For str_replace and insert: the new text.")},
    ),
)
_SCREEN = "Use a computer's screen, mouse and keyboard. Places are in pixels."
_FIRST_ACTIONS = (
    "screenshot cursor_position mouse_move left_click right_click middle_click double_click left_click_drag "
    "key type"
)
_LATER_ACTIONS = f"{_FIRST_ACTIONS} triple_click left_mouse_down left_mouse_up scroll hold_key wait"
_FIRST_INPUTS = {
    "coordinate": _integers("x and y.", 2),
    "text": _string_schema("What to type, or keys, as in ctrl+s."),
}
_LATER_INPUTS = _FIRST_INPUTS | {
    "start_coordinate": _integers("For left_click_drag: x and y.", 2),
    "scroll_direction": _one_of("up down left right"),
    "scroll_amount": value_schema("integer", "In clicks of the wheel."),
    "duration": value_schema("number", "For hold_key and wait, in seconds."),
}
_ZOOMING_COMPUTER = ClientTool(
    _SCREEN,
    object_schema(
        {"action": _one_of(f"{_LATER_ACTIONS} zoom")},
        _LATER_INPUTS | {"region": _integers("For zoom: left, top, right and bottom.", 4)},
    ),
)

# By a tool's whole type where its version differs, and otherwise by its type without the date.
_CLIENT_TOOLS = {
    "bash": ClientTool(
        "Run a command in a bash session that lasts from call to call, and get its output.",
        object_schema(
            {},
            {
                "command": _string_schema("The command line. It is required, unless restart is true."),
                "restart": value_schema("boolean", "Start a new session instead."),
            },
        ),
    ),
    "text_editor_20241022": _FIRST_EDITOR,
    "text_editor_20250124": _FIRST_EDITOR,
    "text_editor": ClientTool(
        _EDITOR, object_schema({"command": _one_of("view create str_replace insert")} | _PATH, _EDITS)
    ),
    "memory": ClientTool(
        "Keep notes that outlast this conversation, as files under /memories. View that folder first.",
        object_schema(
            {"command": _one_of("view create str_replace insert delete rename")},
            _PATH
            | _EDITS
            | {"old_path": _string_schema("For rename."), "new_path": _string_schema("For rename.")},
        ),
    ),
    "computer_20241022": ClientTool(
        _SCREEN, object_schema({"action": _one_of(_FIRST_ACTIONS)}, _FIRST_INPUTS)
    ),
    "computer": ClientTool(_SCREEN, object_schema({"action": _one_of(_LATER_ACTIONS)}, _LATER_INPUTS)),
    "wait": ClientTool(
        "Wait until a tool call that is still running has a result.",
        object_schema({}, {"timeout_seconds": value_schema("integer", "The longest time to wait.")}),
    ),
}


def find_client_tool(kind: str, *, zooms: bool) -> ClientTool | None:
    """Return the description and schema for a tool type, such as bash_20250124, or None if it is unknown.

    `zooms` gives a computer tool the zoom action.
    """
    family = kind.rpartition("_")[0]
    if family == "computer" and zooms:
        return _ZOOMING_COMPUTER
    return _CLIENT_TOOLS.get(kind) or _CLIENT_TOOLS.get(family)

"""A model's markup, as plain data."""

import json
import re
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any, Literal, NamedTuple

# In markup, these stand for a call's id and for its number.
ID, NUMBER = "\0", "\1"

_PIECE = re.compile(r"<[^<>\s]+>|\[/?[A-Z][A-Z_ ]*\]|\s+|\w+|.", re.DOTALL)


def pieces(markup: str) -> list[str]:
    """Split markup into markers, words, spaces and single signs, the units in which it is compared."""
    return _PIECE.findall(markup)


def is_marker(piece: str) -> bool:
    """Return whether a piece is a tag, such as <tool_call> or [INST]."""
    return len(piece) > 2 and piece[0] in "<["


class Tags(NamedTuple):
    """The markup around each argument, where arguments are not one JSON object.

    A string's value is written bare, and any other as JSON.
    """

    before_key: str
    before_text: str
    after_text: str
    before_value: str
    after_value: str
    separator: str = ""


class CallObject(NamedTuple):
    """The keys of a call that is one JSON object."""

    name: str = "name"
    arguments: str = "arguments"
    lead: str = ""  # Members that come before the name.


@dataclass(frozen=True, slots=True, kw_only=True)
class ToolFormat:
    """How a model writes tool calls: opener, call, [between, call, ...], closer.

    A call is a JSON object if there are `keys`. Otherwise it is its name, `after_name` and its arguments.
    """

    opener: str = ""  # If there is none, calls can only begin the answer.
    opener_after_text: str = ""  # The opener of calls that follow text, if it differs.
    between: str | None = None  # None: a turn has one call.
    closer: str = ""
    keys: CallObject | None = None
    after_name: str = ""
    # "bare" is JSON with bare keys and another `quote`. "python" is keyword arguments in parentheses.
    arguments: Literal["json", "tags", "bare", "python"] = "json"
    tags: Tags | None = None
    quote: str = '"'
    has_cdata: bool = False  # A tagged text may be wrapped as XML's CDATA.
    other_head: str = ""  # A regular expression for another way to begin a call, with the group `name`.

    @property
    def fixed_opener(self) -> str:
        """The constant start of the markup that opens a tool call, up to any call id or index in it."""
        return self.opener.partition(ID)[0].partition(NUMBER)[0]

    @property
    def markup(self) -> str:
        """All of the format's markup as one text, in which to look for special tokens."""
        around = (self.opener, self.opener_after_text, self.between or "", self.closer, self.after_name)
        return "\n".join((*around, *(self.tags or ()), self.quote))

    def write(self, calls: list[tuple[str, Any]]) -> str:
        """Return the text of these calls, each a name and its arguments, with the markup around them all."""
        text = ""
        for number, (name, arguments) in enumerate(calls):
            joint = f"{self.closer}\n{self.opener}" if self.between is None else self.between
            own = (joint if number else self.opener) + self._write_call(name, arguments)
            text += own.replace(NUMBER, str(number)).replace(ID, f"call{number:05}")
        return text + self.closer

    def _write_call(self, name: str, arguments: Any) -> str:
        """Write one call's name and arguments, without the markup around it."""
        if keys := self.keys:
            return f'{{{keys.lead}"{keys.name}": "{name}", "{keys.arguments}": {_as_json(arguments)}}}'
        if self.arguments == "json" or not isinstance(arguments, Mapping):
            written = _as_json(arguments)
        elif tags := self.tags:
            written = tags.separator.join(_write_tagged(tags, *argument) for argument in arguments.items())
        elif self.arguments == "python":
            written = f"({', '.join(f'{key}={_as_python(value)}' for key, value in arguments.items())})"
        else:
            written = self._write_bare(arguments)
        return name + self.after_name + written

    def _write_bare(self, value: Any) -> str:
        """Write a value like JSON, but with unquoted keys and the format's own `quote`."""
        if isinstance(value, Mapping):
            return "{" + ",".join(f"{key}:{self._write_bare(member)}" for key, member in value.items()) + "}"
        if isinstance(value, list):
            return f"[{','.join(map(self._write_bare, value))}]"
        return self.quote + value + self.quote if isinstance(value, str) else _as_json(value)


def _as_json(value: Any) -> str:
    return json.dumps(value, ensure_ascii=False)


def _as_python(value: Any) -> str:
    """Write a value as JSON, but with Python's spelling if it is True, False or None."""
    return repr(value) if isinstance(value, bool | None) else _as_json(value)


def _write_tagged(tags: Tags, key: str, value: Any) -> str:
    """Write one argument between its tags: a string as it is, and anything else as JSON."""
    if isinstance(value, str):
        return tags.before_key + key + tags.before_text + value + tags.after_text
    return tags.before_key + key + tags.before_value + _as_json(value) + tags.after_value


class ReasoningFormat(NamedTuple):
    opener: str  # If there is none, every answer begins with reasoning.
    closer: str


THINK = ReasoningFormat("<think>", "</think>")


@dataclass(frozen=True, slots=True, kw_only=True)
class ChatFormat:
    """How a model marks up one turn: its reasoning, its answer and its tool calls."""

    tools: ToolFormat
    reasoning: ReasoningFormat = THINK
    # Whether the template shows that the model reasons. A leading block of reasoning is split off either way.
    reasons: bool = False
    # If so, a prompt that ends with the reasoning's closer has not ended any reasoning.
    turn_opens_with_closer: bool = False
    answer_opener: str = ""  # The markup before an answer that is not a call.
    dropped: tuple[str, ...] = ()  # Markup that is removed wherever it stands in an answer.
    # The token that ends a turn, if calls come after it as a turn of their own. It is not in their opener.
    end_before_calls: str = ""
    # Markers that only a later turn has, for a model that would otherwise go on to write that turn too.
    next_turn: tuple[str, ...] = ()
    id_prefix: str = "call_"  # Nine letters and digits follow.

    def markup(self, *, with_tools: bool) -> str:
        """Return all of the format's markup as one text, in which to look for special tokens."""
        return "\n".join((*self.reasoning, self.answer_opener, *self.dropped, self.tools.markup * with_tools))

"""Finds tool calls in an answer as it streams. The result does not depend on how the text is cut."""

import json
import secrets
import string
from collections.abc import Iterator
from contextlib import suppress
from typing import Any, Literal, NamedTuple

from aviary.engine.outputs.text import split_at_possible_start
from aviary.engine.request import Tools
from aviary.engine.tool_formats import ToolFormat


class Part(NamedTuple):
    """A piece of an answer. A "call" has a function's name, and its "arguments" follow it."""

    kind: Literal["reasoning", "content", "call", "arguments"]
    text: str
    call_id: str = ""


def _read_json(text: str) -> Any:
    with suppress(ValueError, RecursionError):
        return json.loads(text)
    return None


class _CallScanner:
    """Follows one JSON object, a character at a time, and picks out its name and arguments."""

    def __init__(self) -> None:
        self.name: Any = None
        self.arguments = ""  # Not yet taken.
        self.has_arguments = self.closed = False
        self._key: Any = None
        self._segment = ""
        self._depth = 0
        self._in_string = self._escaped = False

    def push(self, char: str) -> None:
        outer_depth, quoted = self._depth, self._in_string
        if quoted:
            self._in_string = self._escaped or char != '"'
            self._escaped = char == "\\" and not self._escaped
        else:
            self._in_string = char == '"'
            self._depth += (char in "{[") - (char in "}]")
        in_arguments = self._key in ("arguments", "parameters")
        if in_arguments and max(outer_depth, self._depth) > 1:
            self.arguments += char
            self.has_arguments = True
        elif not quoted and outer_depth == 1 and char in ":,}]":
            value, self._segment = _read_json(self._segment), ""
            if self._key == "name":
                self.name = value
            elif in_arguments and isinstance(value, str) and value:  # Some models quote the object.
                self.arguments, self.has_arguments = value, True
            self._key = value if char == ":" else None
            self.closed = self._depth == 0
        elif outer_depth:
            self._segment += char


class ToolCallParser:
    def __init__(self, layout: ToolFormat, tools: Tools) -> None:
        self.calls = 0
        self._layout, self._tools = layout, tools
        self._in_markup = not layout.opener
        self._scanner: _CallScanner | None = None
        self._announced = False
        self._unproven = ""  # Markup that is plain text after all, unless a call comes of it.
        self._held = ""  # Might begin a marker.
        self._spaces = ""  # Dropped if a call follows.

    @property
    def is_mid_call(self) -> bool:
        return self._announced

    def push(self, text: str) -> Iterator[Part]:
        for char in text:
            if self._scanner:
                yield from self._push_call(self._scanner, char)
            elif self._in_markup:
                yield from self._push_markup(char)
            else:
                yield from self._push_text(char)

    def finish(self, *, cut: bool) -> Iterator[Part]:
        """Markup that `max_tokens` has cut is dropped: it is neither a call nor something to show."""
        was_call = self._in_markup and (self._layout.opener or self._tools.mode == "required")
        if not self.calls and not (cut and was_call) and (rest := self._spaces + self._unproven):
            yield Part("content", rest)
        if self._held and not cut:
            yield Part("content", self._held)

    def _push_text(self, char: str) -> Iterator[Part]:
        opener = self._layout.opener
        if opener and (self._held + char).endswith(opener):
            self._in_markup, self._unproven, self._held = True, self._held + char, ""
            return
        text, self._held = split_at_possible_start(self._held + char, [opener])
        if text.strip():
            yield Part("content", self._spaces + text)
            self._spaces = ""
        else:
            self._spaces += text

    def _push_markup(self, char: str) -> Iterator[Part]:
        layout = self._layout
        punctuation = string.whitespace + layout.before + (layout.between or "") + layout.after
        if layout.closer.startswith(self._held + char):
            self._held += char
            if self._held == layout.closer:
                yield from self._give_up(self._held if self._unproven else "")
        elif self._held or (char != "{" and char not in punctuation):
            rest = self._held + char
            yield from self._give_up("")
            yield from self.push(rest)
        else:
            self._unproven += char if self._unproven or char == "{" or not self.calls else ""
            if char == "{":
                self._scanner = _CallScanner()
                self._scanner.push(char)

    def _push_call(self, scanner: _CallScanner, char: str) -> Iterator[Part]:
        scanner.push(char)
        if not self._announced:
            self._unproven += char
            if scanner.name is None and not scanner.closed:
                return
            if scanner.name not in self._tools.allowed:
                yield from self._give_up("")
                return
            self._announced, self._unproven, self._spaces = True, "", ""
            self.calls += 1
            if self._is_wanted:
                letters = (secrets.choice(string.ascii_letters + string.digits) for _ in range(9))
                yield Part("call", scanner.name, self._layout.id_prefix + "".join(letters))
        arguments = "{}" if scanner.closed and not scanner.has_arguments else scanner.arguments
        scanner.arguments = ""
        if arguments and self._is_wanted:
            yield Part("arguments", arguments)
        if scanner.closed:
            self._scanner, self._announced = None, False

    @property
    def _is_wanted(self) -> bool:
        return self._tools.parallel or self.calls == 1

    def _give_up(self, more: str) -> Iterator[Part]:
        """Leave the markup. What did not turn out to be a call is text."""
        if self._unproven:
            yield Part("content", self._spaces + self._unproven + more)
            self._spaces = ""
        self._in_markup, self._scanner, self._unproven, self._held = False, None, "", ""

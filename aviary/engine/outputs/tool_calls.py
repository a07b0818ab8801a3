"""Reads a turn's tool calls as they arrive."""

import json
import string
from collections.abc import Callable
from contextlib import suppress
from random import Random

from aviary.engine.formats.description import CallObject, ChatFormat
from aviary.engine.outputs.arguments import read_bare, read_json, read_nested, read_python, read_tagged
from aviary.engine.outputs.reading import SPACES, Reading, TextReader, markup_pattern
from aviary.engine.request import Part, Tools

_NAME = r"(?P<name>[\w.:/-]{1,128}?)"
_NAME_ENDS = r"(?![\w.:/-])"


class ToolCallParser:
    """A streaming parser of tool calls, in any `ToolFormat`."""

    def __init__(
        self,
        reader: TextReader,
        chat: ChatFormat,
        tools: Tools,
        emit: Callable[[Part], None],
        name: str | None,
    ) -> None:
        """Set up to parse tool calls from `reader`, in the model's `chat` format.

        `emit` gets each call's name and pieces of its arguments. `name` seeds the calls' random ids.
        """
        self._random = Random(name)
        self.calls, self.is_mid_call = 0, False
        self._reader, self._chat, self._layout, self._tools, self._emit = (
            reader,
            chat,
            chat.tools,
            tools,
            emit,
        )
        layout = self._layout
        self._call = r"(?=\{)" if layout.keys else _NAME + (self._after_name() or _NAME_ENDS)
        heads = [
            f"{markup_pattern(opener)}{SPACES}{self._call}"
            for opener in (layout.opener, layout.opener_after_text)
        ]
        has_marker = _is_marked(layout.opener)
        anywhere = [heads[0] * has_marker, heads[1] * bool(layout.opener_after_text), layout.other_head]
        anywhere += [f"{markup_pattern(opener)}{SPACES}{self._call}" for opener in _shorter_openers(chat)]
        # The patterns that begin a call: within a text, and at the very start of an answer.
        self.head = "|".join(filter(None, anywhere))
        self.first_head = "|".join(filter(None, [heads[0], self.head]))
        # A model may make several calls though its template writes one. They go back as several turns.
        joint = (
            markup_pattern(layout.between)
            if layout.between is not None
            else "[;,]?"
            if layout.keys
            else "(?!)"
        )
        self._next_head = f"{joint}{SPACES}{self._call}"

    def read(self, head: str) -> Reading[bool]:
        """Consume and emit the calls that begin here with the regex `head`. Return whether there were any.

        If there were none, the text is left as it was.
        """
        if not (yield from self._read_call(head)):
            return False
        while not self.is_mid_call and (yield from self._read_call(self._next_head)):
            pass
        if not self.is_mid_call:
            yield from self._reader.take(markup_pattern(self._layout.closer, or_part=True) + SPACES)
        if self._reader.has_ended and (self.is_mid_call or self._is_cut_in_markup()):
            self._reader.take_all()
        return True

    def _is_cut_in_markup(self) -> bool:
        """Return whether the token limit cut the answer in the markup that follows a call."""
        markup = f"{self._layout.between or ''}{self._layout.closer}"
        return self._reader.was_cut and self._reader.rest.lstrip()[:1] in markup + "{"

    def _after_name(self) -> str:
        """Return the regex for the markup between a function's name and its arguments, or "" for none."""
        markup = markup_pattern(self._layout.after_name)
        return markup and f"{SPACES}{markup}"

    def _read_call(self, head: str) -> Reading[bool]:
        """Read and emit one call that begins with the regex `head`. Return False if none begins here."""
        reader, layout = self._reader, self._layout
        if not (found := (yield from reader.peek(f"{SPACES}(?:{head})"))):
            return False
        if layout.keys:
            unproven = [found[0]]
            reader.rest = reader.rest[found.end() :]
            if not (is_call := (yield from self._read_object(layout.keys, unproven))):
                reader.rest = "".join(unproven) + reader.rest
            return is_call
        if found["name"] not in self._tools.allowed:
            return False
        reader.rest = reader.rest[found.end() :]
        self._announce(name := found["name"])
        match layout.arguments:
            case "json":
                is_whole = yield from read_json(reader, self._emit_arguments)
            case "bare":
                is_whole = yield from read_bare(reader, self._emit_arguments, layout.quote)
            case "python":
                is_whole = yield from read_python(reader, self._emit_arguments)
            case "tags":
                schema = next(function for function in self._tools.functions if function["name"] == name).get(
                    "parameters"
                )
                is_whole = yield from read_tagged(reader, self._emit_arguments, layout, schema or {})
        self.is_mid_call = not is_whole
        return True

    def _read_object(self, keys: CallObject, unproven: list[str]) -> Reading[bool]:
        """Parse a tool call that is one JSON object, in any order, and emit its name and arguments.

        Return False if it names no allowed tool. The text read until then is in `unproven`, to be put back.
        """
        reader, early, has_arguments = self._reader, list[str](), False
        while member := (
            yield from reader.take(rf'{SPACES}[{{,]{SPACES}"(?P<key>\w{{1,64}})"{SPACES}:{SPACES}')
        ):
            unproven.append(member[0])
            if member["key"] in (keys.arguments, "arguments", "parameters") and self.is_mid_call:
                if not (yield from read_json(reader, self._emit_arguments)):
                    return True
                has_arguments = True
                continue
            value: list[str] = []
            if scalar := (yield from reader.take(r"[\w.+-]{1,64}")):
                value.append(scalar[0])
            else:
                yield from read_nested(reader, value.append)
            unproven += value
            if member["key"] in (keys.arguments, "arguments", "parameters"):
                early = value
            elif member["key"] == keys.name and not self.is_mid_call:
                if (name := _read_text("".join(value))) not in self._tools.allowed:
                    return False
                self._announce(str(name))
                if early:
                    self._emit_arguments(_read_text("".join(early)) or "".join(early))
                    has_arguments = True
        if not self.is_mid_call:
            return False
        is_closed = yield from reader.take(rf"{SPACES}\}}")
        if is_closed or not reader.was_cut:
            self._emit_arguments("" if has_arguments else "{}")
            self.is_mid_call = False
        return True

    def _announce(self, name: str) -> None:
        """Begin a call: emit its function's name, with a new id."""
        self.calls, self.is_mid_call = self.calls + 1, True
        letters = "".join(self._random.choices(string.ascii_letters + string.digits, k=9))
        self._emit_wanted(Part("call", name, self._chat.id_prefix + letters))

    def _emit_arguments(self, text: str) -> None:
        self._emit_wanted(Part("arguments", text))

    def _emit_wanted(self, part: Part) -> None:
        """Emit a part, unless it belongs to a second call where parallel calls are off."""
        if self._tools.parallel or self.calls == 1:
            self._emit(part)


def _is_marked(opener: str) -> bool:
    """Return whether the markup that opens a tool call is more than "[", so that it differs from prose."""
    return bool(opener.strip(string.whitespace + "["))


def _shorter_openers(chat: ChatFormat) -> list[str]:
    """Return the shortened forms of the tool call opener that models also write, as without ```json."""
    opener = chat.tools.opener
    forms = [opener.replace("```json", "```"), opener.replace("```json", "")]
    forms += map(opener.removeprefix, chat.dropped)
    return [form for form in dict.fromkeys(forms) if form != opener and _is_marked(form)]


def _read_text(quoted: str) -> str | None:
    """Return the string that a JSON literal stands for, or None if it is not a string."""
    with suppress(ValueError, RecursionError):
        if isinstance(value := json.loads(quoted), str):
            return value
    return None

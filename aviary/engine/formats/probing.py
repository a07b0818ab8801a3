"""Renders probe conversations through a chat template, and derives its formats from the differences."""

import json
import re
from collections.abc import Callable, Collection
from contextlib import suppress
from dataclasses import replace
from functools import cached_property
from itertools import product
from typing import Any, NamedTuple

from aviary.engine.formats import known
from aviary.engine.formats.calls import (
    ARGUMENTS,
    IDS,
    NAMES,
    call_start,
    common_end,
    common_start,
    derive_tool_format,
)
from aviary.engine.formats.description import (
    THINK,
    ChatFormat,
    ReasoningFormat,
    ToolFormat,
    is_marker,
    pieces,
)
from aviary.engine.formats.traits import AS_CHUNKS, Traits

Message = dict[str, Any]
Render = Callable[..., str]  # Takes the messages, and the template's variables by name.

_ASKED, _ANSWER, _THOUGHT, _NOTE = "zqasked", "zqanswer", "zqthought", "zqnote"
_USER = {"role": "user", "content": _ASKED}
_PROPERTIES = {
    key: {"type": "string" if isinstance(value, str) else "integer", "description": "A value."}
    for key, value in ARGUMENTS.items()
}
_PARAMETERS = {"type": "object", "properties": _PROPERTIES, "required": list(ARGUMENTS)}
_TOOLS = [
    {"type": "function", "function": {"name": name, "description": "A tool.", "parameters": _PARAMETERS}}
    for name in NAMES
]
_REASONING_KEYS = ("reasoning_content", "reasoning", "thinking", "thought", AS_CHUNKS)
_SWITCHES = ("enable_thinking", "thinking", "reasoning")
_EXAMPLE_CALL = re.compile(r'(<(\w[^<>\s]*)>)\s*\{\s*"name".{0,300}?(</\2>)', re.DOTALL)


class Findings(NamedTuple):
    """What probing a template found: the model's output format, and the input that it takes."""

    format: ChatFormat
    traits: Traits
    tools_origin: str  # How the tool format was found, in words.


class _CallStyle(NamedTuple):
    """One of the ways in which templates expect a message's tool calls."""

    arguments_as_text: bool = False
    null_content: bool = False

    def turn(self, count: int, ids: tuple[str, ...] = IDS) -> Message:
        """Return an assistant message with `count` dummy tool calls, to test a chat template with."""
        arguments = json.dumps(ARGUMENTS) if self.arguments_as_text else ARGUMENTS
        calls = [
            {"id": ids[at], "type": "function", "function": {"name": NAMES[at], "arguments": arguments}}
            for at in range(count)
        ]
        return {"role": "assistant", "content": None if self.null_content else "", "tool_calls": calls}


def with_reasoning(message: Message, key: str, thought: str) -> Message:
    """Return a message with `thought` added as its reasoning, under the key that a template reads."""
    if key != AS_CHUNKS:
        return message | {key: thought}
    text = [{"type": "text", "text": message["content"]}] if message["content"] else []
    return message | {"content": [{"type": "thinking", "thinking": thought}, *text]}


class Prober:
    """Derives a model's chat format by rendering probe conversations through its template."""

    def __init__(self, render: Render, source: str, end_texts: Collection[str]) -> None:
        """Prepare to probe the template that `render` applies.

        `source` is the template's text. `end_texts` are the tokens that end an answer.
        """
        self._render, self._source, self._end_texts = render, source, end_texts

    def find(self, reads_back: Callable[[ToolFormat, str], bool]) -> Findings:
        """Infer a model's reasoning and tool call markup, and the input that its chat template takes.

        It renders test conversations. `reads_back` tells whether a candidate tool format parses a rendered
        dummy call correctly.
        """
        written = self._written_format(reads_back)
        tools, origin = self._choose_tools(written and written[1])
        style, traits = written[0] if written else _CallStyle(), self._plain_traits()
        one, two = (self._try_render([_USER, style.turn(count)]) for count in (1, 2))
        if "zqvaluea" in one:
            result = {"role": "tool", "tool_call_id": IDS[0], "name": NAMES[0], "content": _NOTE}
            takes_long_ids = self._try_render([_USER, style.turn(1, ("call_0123456789abcdef",))])
            traits = replace(
                traits,
                writes_calls=True,
                writes_several_calls=two.count("zqvaluea") > 1,
                writes_results=_NOTE in self._try_render([_USER, style.turn(1), result]),
                arguments_as_text=style.arguments_as_text,
                null_beside_calls=style.null_content,
                ids="named" if tools == known.TOOL_FORMATS["kimi"] else "any" if takes_long_ids else "short",
            )
        elif traits.tools_variable:
            spoken = {"role": "assistant", "content": _ANSWER}
            results = self._try_render(
                [_USER, spoken, {"role": "tool", "tool_call_id": IDS[0], "content": _NOTE}]
            )
            # A model cannot tell a result that is written just as the user's words are.
            is_unmarked = results == self._try_render([_USER, spoken, {"role": "user", "content": _NOTE}])
            traits = replace(traits, writes_results=_NOTE in results and not is_unmarked)
        key, reasoning = self._written_reasoning(style)
        traits = replace(traits, reasoning_key=key)
        if tools == known.HARMONY.tools:
            return Findings(known.HARMONY, traits, origin)
        reasoning = reasoning or next(
            (r for r in known.MENTIONED_REASONING if r.closer in self._source), None
        )
        end_before_calls = next((end for end in self._end_texts if tools.opener.startswith(end)), "")
        layout = ChatFormat(
            tools=replace(tools, opener=tools.opener.removeprefix(end_before_calls)),
            end_before_calls=end_before_calls,
            reasoning=reasoning or THINK,
            reasons=bool(reasoning),
            answer_opener=self._answer_opener(reasoning or THINK),
            dropped=self._dropped(),
            id_prefix="" if traits.ids == "short" else "call_",
        )
        return Findings(replace(layout, next_turn=self._next_turn(layout, style)), traits, origin)

    def _next_turn(self, layout: ChatFormat, style: _CallStyle) -> tuple[str, ...]:
        """Return the markers that begin the turn after an answer or a call, if no end token precedes them.

        Generation must stop at them, or the model would write that turn too.
        """
        own = {*pieces(layout.markup(with_tools=True))}
        asking = {"role": "user", "content": _NOTE}
        result = {"role": "tool", "tool_call_id": IDS[0], "name": NAMES[0], "content": _NOTE}
        tails = (
            self._turn({"role": "assistant", "content": _ANSWER}, asking).partition(_ANSWER)[2],
            self._turn(style.turn(1), result).partition("zqvaluec")[2],
        )
        found = []
        for tail in (each.partition(_NOTE)[0] for each in tails):
            ends = min((tail.find(end) for end in self._end_texts if end in tail), default=len(tail))
            found += [piece for piece in pieces(tail[:ends]) if is_marker(piece) and piece not in own][:1]
        return tuple(dict.fromkeys(found))

    def _try_render(self, messages: list[Message], **variables: Any) -> str:
        """Render messages, or return "" if the template raises. It is a program, and may raise anything."""
        # Some templates demand reasoning in every turn, so try that too.
        for turns in (messages, [{"reasoning_content": ""} | message for message in messages]):
            with suppress(Exception):
                return self._render(
                    turns, **{"tools": self._tools, "add_generation_prompt": False} | variables
                )
        return ""

    def _turn(self, *answers: Message, **variables: Any) -> str:
        """Render a dummy user question and then `answers`, and return the text after the question, or ""."""
        return self._try_render([_USER, *answers], **variables).rpartition(_ASKED)[2]

    @cached_property
    def _tools(self) -> list[dict[str, Any]] | None:
        """The dummy tool definitions to render with, or None if the template fails when given tools."""
        return _TOOLS if self._try_render([_USER], tools=_TOOLS) else None

    @cached_property
    def _prompt(self) -> str:
        """The text that the template writes after the user's question, with the generation prompt."""
        return self._turn(add_generation_prompt=True)

    @cached_property
    def _around_answer(self) -> tuple[str, str]:
        """The text that the template writes between a question and its answer, and after the answer."""
        before, _, after = self._turn({"role": "assistant", "content": _ANSWER}).partition(_ANSWER)
        return before, after

    def _plain_traits(self) -> Traits:
        """Test the template's support for system messages, tools, a reasoning switch and an effort."""

        def changes(name: str, *values: object) -> bool:
            """Return whether these values of a template variable give different prompts."""
            renders = {
                self._try_render([_USER], add_generation_prompt=True, **{name: value}) for value in values
            }
            return len(renders - {""}) > 1

        first, later = {"role": "system", "content": _THOUGHT}, {"role": "system", "content": _NOTE}
        both = self._try_render([first, _USER, {"role": "assistant", "content": _ANSWER}, later, _USER])
        listing = (
            name for name in ("tools", "xml_tools") if NAMES[1] in self._try_render([_USER], **{name: _TOOLS})
        )
        return Traits(
            first_system=_THOUGHT in self._try_render([first, _USER]),
            later_system=_THOUGHT in both and _NOTE in both,
            tools_variable=next(listing, None),
            switch=next((name for name in _SWITCHES if changes(name, True, False)), None),
            takes_effort=changes("reasoning_effort", "low", "high"),
        )

    def _own_part(self, turn: str) -> str:
        """Return the part of a rendered turn that the model itself would generate."""
        before, after = self._around_answer
        turn = turn[max(len(common_start(turn, other)) for other in (before, self._prompt)) :]
        turn = turn[: len(turn) - len(common_end(turn, after))]
        last = turn.rfind("zqvaluec")
        ends = [turn.find(end, last) for end in (*self._end_texts, *filter(is_marker, pieces(after)[:1]))]
        return turn[: min((end for end in ends if end >= 0), default=len(turn))].rstrip()

    def _written_format(
        self, reads_back: Callable[[ToolFormat, str], bool]
    ) -> tuple[_CallStyle, ToolFormat] | None:
        """Infer the model's tool call syntax by rendering dummy calls, or return None if none parses back.

        Also return the message style that worked: arguments as an object or as text, and content "" or None.
        """
        for null_content, as_text in product((False, True), repeat=2):
            style = _CallStyle(as_text, null_content)
            one, two = (self._own_part(self._turn(style.turn(count))) for count in (1, 2))
            is_repr = "'zqkeya'" in one  # The template expected a text, and printed our mapping.
            if not is_repr and (layout := derive_tool_format(one, two)) and reads_back(layout, one):
                break
        else:
            return None
        _, spoke, rest = self._turn(style.turn(1) | {"content": _ANSWER}).partition(_ANSWER)
        if spoke and not layout.opener.strip() and (start := call_start(rest)):
            layout = replace(layout, opener_after_text=rest[:start].strip())
        return style, replace(layout, has_cdata="<![CDATA[" in self._source)

    def _choose_tools(self, written: ToolFormat | None) -> tuple[ToolFormat, str]:
        """Return the model's tool call format, and a phrase for users that says how it was found.

        `written` is the format inferred from rendered calls, if any. Known families override it. Without it,
        hints in the template's text decide, and the default is Hermes.
        """
        for text, name in known.NOT_DERIVED.items():
            if text in self._source:
                return known.TOOL_FORMATS[name], f"{name}, which its template uses"
        if written:
            return written, "as its template writes them"
        if example := _EXAMPLE_CALL.search(self._try_render([_USER], xml_tools=_TOOLS)):
            return known.wrapped_json_format(example[1], example[3]), "as its template's prompt teaches"
        for text, name in known.MENTIONED.items():
            if text in self._source:
                return known.TOOL_FORMATS[name], f"{name}, which its template mentions"
        return known.TOOL_FORMATS["hermes"], "hermes, since it has no format of its own"

    def _written_reasoning(self, style: _CallStyle) -> tuple[str | None, ReasoningFormat | None]:
        """Return the message key from which the template reads reasoning, and the markup around it.

        Either is None if not found. A turn with calls is tried too, since some templates keep the reasoning
        only of those.
        """
        answers = {"role": "assistant", "content": _ANSWER}, style.turn(1)
        for answer, key in product(answers, _REASONING_KEYS):
            turn = self._turn(with_reasoning(answer, key, _THOUGHT), enable_thinking=True)
            before, thought, after = turn.partition(_THOUGHT)
            is_printed_as_list = re.search("""thinking['"]:""", before)
            if not thought or is_printed_as_list:
                continue
            opening, closing = pieces(before), pieces(after)
            markers = [at for at, piece in enumerate(opening) if is_marker(piece)]
            ends = next((at + 1 for at, piece in enumerate(closing) if is_marker(piece)), 0)
            closer = "".join(closing[:ends])
            if not markers or not closer or _ANSWER in closer or NAMES[0] in closer:
                return key, None
            is_unmarked = before.strip() == self._around_answer[0].strip()
            return key, ReasoningFormat("" if is_unmarked else "".join(opening[markers[-1] :]), closer)
        return None, None

    def _answer_opener(self, reasoning: ReasoningFormat) -> str:
        """Return the markup that the model writes after any reasoning and before a plain answer, or ""."""
        before = self._around_answer[0]
        own = before[len(common_start(before, self._prompt)) :].rpartition(reasoning.closer.strip())[2]
        last = pieces(self._prompt.strip())[-1:]
        # Where the prompt's last piece comes later, the two have parted before the answer's own markup.
        return own.lstrip() if own.strip() and not (last and is_marker(last[0]) and last[0] in own) else ""

    def _dropped(self) -> tuple[str, ...]:
        """Return the closing tags that the model writes after an answer, which are stripped from its text.

        End tokens are not among them, since those stop generation.
        """
        closers = [piece for piece in pieces(self._around_answer[1].strip())[:1] if is_marker(piece)]
        mentioned = [markup for text, markup in known.MENTIONED_MARKUP.items() if text in self._source]
        return tuple(markup for markup in closers + mentioned if markup not in self._end_texts)

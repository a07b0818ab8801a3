"""Works out a tool format from the text that a template writes for two probe calls."""

import json
import re
from collections.abc import Iterator
from contextlib import suppress
from dataclasses import replace
from itertools import takewhile
from typing import Any

from aviary.engine.formats.description import ID, NUMBER, CallObject, Tags, ToolFormat, pieces

NAMES = ("zqfirst", "zqsecond")
IDS = ("zqcallid1", "zqcallid2")  # Mistral's must have nine letters and digits.
ARGUMENTS = {"zqkeya": "zqvaluea", "zqkeyb": 7351, "zqkeyc": "zqvaluec"}


def common_start(*texts: str) -> str:
    """Return the longest common prefix of the texts, in whole pieces of markup."""
    together = takewhile(lambda each: len(set(each)) == 1, zip(*map(pieces, texts), strict=False))
    return "".join(each[0] for each in together)


def common_end(*texts: str) -> str:
    """Return the longest common suffix of the texts, in whole pieces of markup."""
    backwards = zip(*(reversed(pieces(text)) for text in texts), strict=False)
    return "".join(reversed([each[0] for each in takewhile(lambda each: len(set(each)) == 1, backwards)]))


def derive_tool_format(one: str, two: str | None) -> ToolFormat | None:
    """Infer a model's tool call syntax from how its chat template renders dummy calls, or return None.

    `one` and `two` are assistant turns with one call and with two, without the markup around every turn.
    """
    if not (found := _read_call(one, 0)):
        return None
    layout, start, stop = found
    between = None
    if two and (first := _read_call(two, 0)) and (second := _read_call(two, 1, first[2])):
        between = two[first[2] : second[1]]
        one, stop = one[:stop] + two[second[2] :], stop  # Some templates close only several calls.
    return replace(
        layout,
        opener=_generalize(one[:start]),
        between=between and _generalize(between),
        closer=_generalize(one[stop:]),
        after_name=_generalize(layout.after_name),
    )


def call_start(turn: str) -> int | None:
    """Return the character offset of the first dummy tool call in a rendered turn, or None."""
    found = _read_call(turn, 0)
    return found[1] if found else None


def _generalize(markup: str) -> str:
    """Replace the dummy tool calls' ids, names and indexes in rendered markup by wildcard characters."""
    return re.sub(r"(?<![^\W_])[012](?![^\W_])", NUMBER, re.sub("|".join(IDS + NAMES), ID, markup))


def _json_objects(text: str, start: int) -> Iterator[tuple[dict[str, Any], int, int]]:
    """Yield each JSON object in a text from `start` on, nested ones too, with its start and stop."""
    for brace in re.compile(r"\{").finditer(text, start):
        with suppress(ValueError):
            value, stop = json.JSONDecoder().raw_decode(text, brace.start())
            yield value, brace.start(), stop


def _read_call(turn: str, number: int, start: int = 0) -> tuple[ToolFormat, int, int] | None:
    """Find dummy tool call `number` (0 or 1) in a rendered turn, from offset `start` on.

    Return the syntax that it is written in, and its start and end offsets, or None if it is not recognised.
    """
    name = NAMES[number]
    if (named := turn.find(name, start)) < 0:
        return None
    after = named + len(name)
    for value, begins, stop in _json_objects(turn, start):
        keys = [next((key for key in value if value[key] == wanted), None) for wanted in (name, ARGUMENTS)]
        if keys[0] and keys[1]:
            lead = turn[begins + 1 : turn.index(json.dumps(keys[0]), begins)].lstrip()
            lead = "" if keys[1] in lead else _generalize(lead)
            return ToolFormat(keys=CallObject(keys[0], keys[1], lead)), begins, stop
        if value == ARGUMENTS and begins >= after:
            return ToolFormat(after_name=turn[after:begins]), named, stop
    words = [str(word) for argument in ARGUMENTS.items() for word in argument]
    if not (found := re.compile("(.*?)".join(["", *words]), re.DOTALL).match(turn, after)):
        return None
    layout, length = _read_arguments(*found.groups(), turn[found.end() :])
    has_ends = layout.tags.after_text if layout.tags else layout.quote
    return (layout, named, found.end() + length) if has_ends else None


def _read_arguments(*gaps: str) -> tuple[ToolFormat, int]:
    """Infer how a template writes tool arguments: as Python keywords, with unquoted keys, or in tags.

    `gaps` are the rendered texts before, between and after a dummy call's three keys and values. Return the
    format, and how many characters after the last value close the arguments.
    """
    to_key, before_text, text_to_key, before_value, value_to_key, _, rest = gaps
    after_text = common_start(text_to_key, rest).rstrip()
    if to_key.endswith("(") and before_text.lstrip().startswith("="):
        return ToolFormat(after_name=to_key[:-1], arguments="python"), rest.find(")") + 1
    if to_key.rstrip().endswith("{") and before_value.strip() == ":":
        after_name = to_key.rstrip()[:-1]
        return ToolFormat(after_name=after_name, arguments="bare", quote=after_text), rest.find("}") + 1
    following = text_to_key[len(after_text) :]
    before_key = common_end(to_key, following)
    after_value = value_to_key.removesuffix(following)
    tags = Tags(
        before_key, before_text, after_text, before_value, after_value, following.removesuffix(before_key)
    )
    return ToolFormat(after_name=to_key.removesuffix(before_key), arguments="tags", tags=tags), len(
        after_text
    )

"""Builds a Lark grammar around a model's markup, whose added tokens can be written only as themselves."""

import json
import re
from collections.abc import Iterable, Mapping

from aviary.engine.formats.description import ID, NUMBER

ANY_TEXT = r"/(.|\n)*/"
_WILDCARDS = {ID: "/[a-zA-Z0-9]{9}/", NUMBER: "/[0-9]{1,3}/"}


def quoted(text: str) -> str:
    """Return a text as a Lark string literal."""
    return json.dumps(text, ensure_ascii=False)


def one_of(options: Iterable[str]) -> str:
    """Return a Lark expression that matches any one of the options."""
    return f"({' | '.join(options)})"


class Rules:
    """The rules of a Lark grammar that is being built."""

    def __init__(self, tokens: Mapping[str, int]) -> None:
        """Start an empty Lark grammar. `tokens` maps the text of special tokens in its literals to ids."""
        self._tokens, self._rules = tokens, list[str]()
        # Equal rules are shared, since many tools have arguments of one type.
        self._names: dict[tuple[str, str], str] = {}
        self._unit = re.compile(
            f"({'|'.join(map(re.escape, sorted([*tokens, *_WILDCARDS], key=len)[::-1]))})"
        )

    def grammar(self, start: str) -> str:
        """Return the whole grammar's text, with the expression `start` as its start rule."""
        return "\n".join([f"start: {start}", *self._rules])

    def add(self, body: str = "", attributes: str = "") -> str:
        """Add a rule, unless an equal one exists, and return its name.

        A recursive one is added empty, and then given to `define`.
        """
        if not (body and (name := self._names.get((body, attributes)))):
            name = self._names[body, attributes] = f"rule_{len(self._rules)}"
            self._rules.append(f"{name}{attributes}: {body}")
        return name

    def define(self, name: str, body: str) -> None:
        """Set the body of a rule that was added empty."""
        self._rules[int(name.removeprefix("rule_"))] += body

    def literal(self, markup: str) -> str:
        """Return a Lark expression for exactly this text, with its special tokens matched by id."""
        return " ".join(map(self._write, self._split(markup)))

    def until(self, markup: str, text: str = ANY_TEXT) -> str:
        """Return an expression for text that matches the regex `text`, and then for the markup that ends it.

        With the default `text`, spaces before the markup count as text.
        """
        first, *rest = self._split(markup.lstrip() if text == ANY_TEXT else markup)
        if first.isspace() and rest:
            text, first, *rest = f"{text} {quoted(first)}", *rest
        ended = f"{text} {self._write(first)}"
        return " ".join(
            [ended if first in self._tokens else self.add(ended, "[lazy]"), *map(self._write, rest)]
        )

    def _split(self, markup: str) -> list[str]:
        """Split a text into special tokens, wildcards for a tool call's id or number, and plain text."""
        return list(filter(None, self._unit.split(markup)))

    def _write(self, unit: str) -> str:
        """Return the Lark expression for one added token, wildcard or plain text."""
        return f"<[{self._tokens[unit]}]>" if unit in self._tokens else _WILDCARDS.get(unit) or quoted(unit)

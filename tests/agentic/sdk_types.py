"""Walks an SDK's request types, and makes a small request for each field and each type of object in them."""

import typing
from collections.abc import Callable, Mapping
from types import NoneType, UnionType
from typing import Any, NamedTuple, NotRequired, Required

import pydantic
from typing_extensions import get_type_hints, is_typeddict

# Fields that hold the same types as another, whose name then stands for both.
_SAME_PLACE = {"definition": "tools", "add": "replace", "remove": "reference", "output": "content"}
_SAME_PLACE |= {"system": "content", "tool_changes": "content"}
WORD = "zqword"  # In every text of the thing that a request is made for.


class Feature(NamedTuple):
    """A type is named PLACE:TYPE, after the field that holds it. Its fields are PLACE:TYPE.FIELD."""

    name: str
    request: dict


def _bare(hint):
    while typing.get_origin(hint) in (Required, NotRequired, typing.Annotated):
        hint = typing.get_args(hint)[0]
    return hint


def _is_object(hint):
    # Anthropic's requests also take its answers' classes, which repeat the types that are walked.
    is_model = isinstance(hint, type) and issubclass(hint, pydantic.BaseModel)
    return is_typeddict(hint) or (is_model and hint.__module__.startswith("openai"))


def _fields(kind):
    """Return each field's type, and whether it is required."""
    if is_typeddict(kind):
        hints = get_type_hints(kind, include_extras=True)
        return {name: (_bare(hint), typing.get_origin(hint) is Required) for name, hint in hints.items()}
    return {name: (field.annotation, field.is_required()) for name, field in kind.model_fields.items()}


def _options(hint):
    hint = _bare(hint)
    if typing.get_origin(hint) not in (typing.Union, UnionType):
        return [hint]
    return [option for each in typing.get_args(hint) if each is not NoneType for option in _options(each)]


def _objects_in(hint, wrap=lambda value: value):
    """Yield each class that a field may hold, with a function from its object to the field's value."""
    for option in _options(hint):
        origin, arguments = typing.get_origin(option), typing.get_args(option)
        if _is_object(option):
            yield option, wrap
        elif origin and origin is not typing.Literal and not issubclass(origin, Mapping):
            yield from _objects_in(arguments[0], lambda value: wrap([value]))


def _tags(kind):
    fields = _fields(kind)
    for name in ("type", "role"):
        if name in fields and typing.get_origin(first := _options(fields[name][0])[0]) is typing.Literal:
            return [(name, tag) for tag in typing.get_args(first)]
    return [(None, None)]


class Walker:
    def __init__(self, samples: Mapping[str, Any], goes_into: Callable[[str], bool]):
        """`samples` has the values that cannot be guessed, by a feature's name or by a field's alone."""
        self._samples, self._goes_into, self._seen = samples, goes_into, set()

    def walk(self, kind, place="", request=lambda value: value):
        for tag_field, tag in _tags(kind):
            owner = f"{place}:{tag}" if tag else place
            tagged = {tag_field: tag} if tag else {}
            if tag and self._is_new(owner):
                yield Feature(owner, request(self._object(kind, owner, WORD) | tagged))
            if tag and not self._goes_into(owner):
                continue
            least = self._object(kind, owner, "a") | tagged
            # A request's own tools come before those that its items add.
            for field, (hint, _) in sorted(_fields(kind).items(), key=lambda each: each[0] != "tools"):
                name = f"{owner}.{field}".lstrip(".")
                if field != tag_field and self._is_new(name):
                    yield Feature(name, request(least | {field: self._value(hint, name, WORD)}))
                # Assistant turns come first, since they may hold every type of block.
                inner = sorted(_objects_in(hint), key=lambda each: "Assistant" not in each[0].__name__)
                for each, wrap in inner if self._goes_into(name) else ():
                    if self._is_new((field, each)):
                        within = lambda value, f=field, w=wrap, rest=least: request(rest | {f: w(value)})  # noqa: E731
                        yield from self.walk(each, _SAME_PLACE.get(field, field), within)

    def _is_new(self, key):
        is_new = key not in self._seen
        self._seen.add(key)
        return is_new

    def _object(self, kind, owner, word):
        required = {name: hint for name, (hint, is_required) in _fields(kind).items() if is_required}
        least = {
            name: self._value(hint, f"{owner}.{name}".lstrip("."), word) for name, hint in required.items()
        }
        return least | self._samples.get(owner, {})

    def _value(self, hint, name, word):
        for key in (name, "." + name.rpartition(".")[2]):
            if key in self._samples:
                return self._samples[key]
        hint = _options(hint)[0]
        origin = typing.get_origin(hint)
        if _is_object(hint):
            [(tag_field, tag), *_] = _tags(hint)
            least = self._object(hint, name.rpartition(".")[2] + f":{tag}" * bool(tag), word)
            first = next(iter(_fields(hint).items()), None)  # So that it is not empty.
            if first and not least and not tag:
                least = {first[0]: self._value(first[1][0], f"{name}.{first[0]}", word)}
            return least | ({tag_field: tag} if tag else {})
        if origin is typing.Literal:
            return typing.get_args(hint)[-1]
        if origin and not issubclass(origin, Mapping):
            return [self._value(typing.get_args(hint)[0], f"{name}[]", word)]
        return {str: word, int: 1, float: 0.5, bool: True}.get(hint, {word: word})

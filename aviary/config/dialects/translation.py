"""Rewrites a config document and records each change. Errors still point to the original lines."""

import json
from collections.abc import Collection
from typing import Any, NamedTuple, NoReturn, TypeVar

from pydantic import BaseModel, TypeAdapter, ValidationError

from aviary.config.document import Document, KeyPath
from aviary.errors import SetupError

Value = TypeVar("Value")

_NO_EFFECT = "it had no effect"


class Change(NamedTuple):
    key: str
    what: str


class Translated(NamedTuple):
    document: Document  # A model file of ours, which names the lines of the original.
    changes: tuple[Change, ...]


def _split(key: str) -> KeyPath:
    """Split a dotted key into its path."""
    return tuple(key.split(".")) if key else ()


def _relative_key(old: str, new: str) -> str:
    """Return the key `new` for a message about `old`, without its path if both share a section."""
    section, _, name = new.rpartition(".")
    return name if section == old.rpartition(".")[0] else new


class Translation:
    """Edits a document by dotted keys, and records the changes. A null counts as a missing key."""

    def __init__(self, document: Document) -> None:
        self.changes: list[Change] = []
        self._document = document

    def get(self, key: str) -> Any:
        """Return the value at a dotted key, or None."""
        value = self._document.data
        for name in _split(key):
            value = value.get(name) if isinstance(value, dict) else None
        return value

    def has(self, key: str) -> bool:
        return self.get(key) is not None

    def read(self, key: str, kind: type[Value]) -> Value | None:
        """Return the value at `key` validated as `kind`, or None if it is absent. Refuse an invalid one."""
        try:
            return TypeAdapter(kind).validate_python(self.get(key)) if self.has(key) else None
        except ValidationError as error:
            self.refuse(key, error.errors()[0]["msg"].replace("Input should be", "must be"))

    def section(self, key: str) -> dict[str, Any]:
        """Return the dict at `key` itself, not a copy, or an unattached empty one if it is absent.

        Raise SetupError if the value is not a section.
        """
        section = self.get(key)
        if not isinstance(section, dict | None):
            self.refuse(key, "must be a section of indented `key: value` lines")
        return section or {}

    def pop(self, key: str) -> Any:
        """Remove a dotted key and return its value, or None. No change is recorded."""
        parent, _, name = key.rpartition(".")
        section = self.get(parent)
        return section.pop(name, None) if isinstance(section, dict) else None

    def put(self, key: str, value: Any) -> None:
        """Set the value at a dotted key, and create the sections above it. No change is recorded."""
        parent, _, name = key.rpartition(".")
        if not (section := self.section(parent)) and parent:
            self.put(parent, section)
        section[name] = value

    def note(self, key: str, what: str) -> None:
        """Record for `aviary check` what became of one of the other tool's keys, such as "is dropped"."""
        self.changes.append(Change(self._as_written(key), what))

    def refuse(self, key: str, reason: str) -> NoReturn:
        """Raise SetupError for a key, with its file, line and original name."""
        raise SetupError(f"{self._document.place(_split(key))}: {self._as_written(key)}: {reason}")

    def drop(self, key: str, why: str = _NO_EFFECT) -> None:
        """Remove a key if it is set, and record why."""
        if self.pop(key) is not None:
            self.note(key, f"is dropped: {why}")

    def drop_unknown(self, key: str, schema: type[BaseModel]) -> None:
        """Drop the keys of the section `key` that `schema` does not have."""
        for name in [name for name in self.section(key) if name not in schema.model_fields]:
            del self.section(key)[name]
            self.note(f"{key}.{name}".lstrip("."), f"is dropped: {_NO_EFFECT}")

    def refuse_if_set(self, key: str, reason: str, allowed: Collection[Any] = ()) -> None:
        """Remove an unsupported key, and raise unless its value is empty or in `allowed`."""
        if (value := self.pop(key)) and value not in allowed:
            self.refuse(key, f"is not supported: {reason}")

    def move(self, old: str, new: str) -> None:
        """Rename a key if it is set, and record that. Refuse a file that has both spellings."""
        if (value := self.pop(old)) is None:
            return
        if self.has(new):
            self.refuse(old, f"means the same as {self._as_written(new)}; keep one")
        self.put(new, value)
        self.note(old, f"is now {_relative_key(old, new)}")
        self._document.record_move(_split(old), _split(new))

    def replace(self, old: str, settings: dict[str, Any], why: str = "") -> None:
        """Remove the key `old`, set the dotted keys of `settings` instead, and record that."""
        self.pop(old)
        shown = " and ".join(
            ("" if new == old else f"{_relative_key(old, new)}: ") + json.dumps(value, default=str)
            for new, value in settings.items()
        )
        self.note(old, f"is now {shown}" + (f" ({why})" if why else ""))
        written = self._document.as_written(_split(old))
        for new, value in settings.items():
            self.put(new, value)
            self._document.origins[_split(new)] = written

    def default(self, key: str, value: Any) -> None:
        """Set a missing key to the default that it had in the original format."""
        if not self.has(key):
            self.put(key, value)
            self.note(key, f"is set to its old default, {json.dumps(value)}")

    def _as_written(self, key: str) -> str:
        """Return the dotted key under which the user wrote a value, before it was moved."""
        return ".".join(map(str, self._document.as_written(_split(key))))

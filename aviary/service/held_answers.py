"""Holds answers for a while, and never writes them down. One instance serves all routers."""

from collections import Counter, OrderedDict, defaultdict
from dataclasses import dataclass

HELD_S = 3600
MAX_BYTES = 256 << 20
_OVERHEAD_BYTES = 300  # The memory counted for each entry and each line, beyond its text.


@dataclass(eq=False, slots=True)
class _Line:
    """One line of a content. Contents that begin alike share those lines."""

    previous: "_Line | None"
    text: bytes
    users: int = 0  # The entries that end with it, and the lines that follow it.


class HeldAnswers:
    """An in-memory store of responses that expire, in which conversations share their common lines.

    When it is full, the owner with the most loses its oldest.
    """

    def __init__(self, max_bytes: int = MAX_BYTES) -> None:
        self._max_bytes = max_bytes
        # By owner and name: when an entry expires, and its last line.
        self._entries: defaultdict[str, OrderedDict[str, tuple[float, _Line]]] = defaultdict(OrderedDict)
        self._lines: dict[tuple[str, _Line | None, bytes], _Line] = {}
        self._sizes: Counter[str] = Counter()

    def put(self, owner: str, name: str, content: bytes | None, now: float) -> None:
        """Cache a response's `content` under `name` in the caller `owner`'s namespace, for an hour.

        None removes it. Expired entries are dropped too, and over the size limit, the largest owner's oldest.
        """
        self._remove(owner, name)
        if content is not None:
            self._entries[owner][name] = now + HELD_S, self._add_lines(owner, content)
            self._sizes[owner] += _OVERHEAD_BYTES
        for holder, entries in self._entries.items():
            while entries and next(iter(entries.values()))[0] <= now:
                self._remove(holder, next(iter(entries)))
        while self._sizes.total() > self._max_bytes:
            [(largest, _)] = self._sizes.most_common(1)
            self._remove(largest, next(iter(self._entries[largest])))

    def get(self, owner: str, name: str, now: float) -> bytes | None:
        """Return the content held under a name, or None if it is missing or has expired."""
        until, line = self._entries[owner].get(name) or (now, None)
        texts = []
        while line:
            texts.append(line.text)
            line = line.previous
        return b"\n".join(reversed(texts)) if now < until else None

    def _add_lines(self, owner: str, content: bytes) -> _Line:
        """Store `content` as a chain of lines, sharing any prefix that the owner already has.

        Return the last line, with its reference count raised.
        """
        previous = None
        for text in content.split(b"\n"):
            if not (line := self._lines.get((owner, previous, text))):
                line = self._lines[owner, previous, text] = _Line(previous, text)
                self._sizes[owner] += len(text) + _OVERHEAD_BYTES
                if previous:
                    previous.users += 1
            previous = line
        assert previous
        previous.users += 1
        return previous

    def _remove(self, owner: str, name: str) -> None:
        """Delete an entry, and those of its lines that no other entry shares."""
        _, line = self._entries[owner].pop(name, (0, None))
        self._sizes[owner] -= _OVERHEAD_BYTES if line else 0
        while line:
            line.users -= 1
            if line.users:
                return
            del self._lines[owner, line.previous, line.text]
            self._sizes[owner] -= len(line.text) + _OVERHEAD_BYTES
            line = line.previous

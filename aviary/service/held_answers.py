"""What the service holds for a while, and never writes down. One instance serves all routers."""

from collections import Counter, OrderedDict

HELD_S = 3600
MOST_BYTES = 256 << 20
_ENTRY_BYTES = 400


class HeldAnswers:
    """When it is full, the owner that holds most loses its oldest."""

    def __init__(self, most_bytes: int = MOST_BYTES) -> None:
        self._most_bytes = most_bytes
        self._held: dict[str, OrderedDict[str, tuple[float, bytes]]] = {}
        self._sizes: Counter[str] = Counter()

    def put(self, owner: str, name: str, content: bytes | None, now: float) -> None:
        """None removes it."""
        self._remove(owner, name)
        if content is not None:
            self._held.setdefault(owner, OrderedDict())[name] = now + HELD_S, content
            self._sizes[owner] += len(content) + _ENTRY_BYTES
        for each, held in self._held.items():
            while held and next(iter(held.values()))[0] <= now:
                self._remove(each, next(iter(held)))
        while self._sizes.total() > self._most_bytes:
            [(largest, _)] = self._sizes.most_common(1)
            self._remove(largest, next(iter(self._held[largest])))

    def get(self, owner: str, name: str, now: float) -> bytes | None:
        until, content = self._held.get(owner, OrderedDict()).get(name) or (now, None)
        return content if now < until else None

    def _remove(self, owner: str, name: str) -> None:
        if entry := self._held.get(owner, OrderedDict()).pop(name, None):
            self._sizes[owner] -= len(entry[1]) + _ENTRY_BYTES

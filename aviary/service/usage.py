"""Requests and tokens by day, key and model.

usage-v1/DAY.WRITER.json is one run's rows for one day in UTC. No two processes write one file.
"""

import json
import secrets
from collections import Counter, defaultdict
from collections.abc import Iterable, Mapping
from datetime import UTC, datetime
from typing import Any

from aviary.storage.store import StorageError, Store

COUNTS = ("requests", "prompt_tokens", "cached_tokens", "completion_tokens")
_FOLDER = "usage-v1"

User = tuple[str, str, str]  # A tenant, its key's name, and a model.
Usage = Mapping[User, list[int]]  # Each has the COUNTS.


def add_usage(totals: dict[User, list[int]], user: User, counts: Iterable[int]) -> None:
    totals[user] = [sum(pair) for pair in zip(totals.get(user, [0] * len(COUNTS)), counts, strict=True)]


def today() -> str:
    return datetime.now(UTC).date().isoformat()


class Ledger:
    """`read` and `write` block. The rest is for one thread."""

    def __init__(self, store: Store) -> None:
        self._store, self._writer = store, secrets.token_hex(8)
        self._days: defaultdict[str, dict[User, list[int]]] = defaultdict(dict)
        self._unsaved: set[str] = set()
        self._spent: Counter[tuple[str, str]] = Counter()  # Tokens, by month and tenant.

    def add(self, usage: Usage) -> None:
        day = today()
        for user, counts in usage.items():
            add_usage(self._days[day], user, counts)
            self._unsaved.add(day)
        self.count_spent({day: usage})

    def count_spent(self, days: Mapping[str, Usage]) -> None:
        for day, usage in days.items():
            for (tenant, _, _), (_, prompt, _, completion) in usage.items():
                self._spent[day[:7], tenant] += prompt + completion

    def spent(self, tenant: str) -> int:
        """This month."""
        return self._spent[today()[:7], tenant]

    def take_unsaved(self) -> dict[str, Usage]:
        days, self._unsaved = self._unsaved, set()
        return {day: dict(self._days[day]) for day in days}

    def keep_unsaved(self, days: Iterable[str]) -> None:
        self._unsaved.update(days)

    def write(self, days: Mapping[str, Usage]) -> None:
        for day, usage in days.items():
            rows = [[*user, *counts] for user, counts in usage.items()]
            self._store.write(f"{_FOLDER}/{day}.{self._writer}.json", json.dumps(rows).encode())

    def read(self, since: str, until: str) -> dict[str, dict[User, list[int]]]:
        """What other runs have written."""
        days: defaultdict[str, dict[User, list[int]]] = defaultdict(dict)
        for name in self._store.names(_FOLDER):
            if since <= (day := name[:10]) <= until and self._writer not in name:
                try:
                    for tenant, key, model, *counts in json.loads(
                        self._store.read(f"{_FOLDER}/{name}") or "[]"
                    ):
                        add_usage(days[day], (tenant, key, model), counts)
                except (ValueError, TypeError):
                    raise StorageError(
                        f"{_FOLDER}/{name} in the state is damaged. Restore or delete it."
                    ) from None
        return days

    def rows(
        self, days: dict[str, dict[User, list[int]]], since: str, until: str, tenant: str | None
    ) -> list[dict[str, Any]]:
        """Add this run's to what `read` gave."""
        for day, usage in self._days.items():
            for user, counts in usage.items() if since <= day <= until else ():
                add_usage(days.setdefault(day, {}), user, counts)
        return [
            {"day": day, "key": key, "model": model} | dict(zip(COUNTS, counts, strict=True))
            for day, usage in sorted(days.items())
            for (own, key, model), counts in sorted(usage.items(), key=lambda row: row[0][1:])
            if tenant in (None, own)
        ]

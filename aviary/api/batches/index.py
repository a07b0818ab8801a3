"""An index of stored records, so that a page of a list reads only that page's names and records.

A bucket lists names in ascending order only, and by nothing but their folder. So each record has an entry in
the folder of its group (a file's purpose) for each order, and descending entries have their digits inverted.
Only an entry's name is ever read. The index is a cache, which `repair` makes again from the records.

index/KIND/OWNER/GROUP.ORDER/AAAA/BBB/REST   an entry; AAAA spans three days, and BBB about a minute
index/KIND/OWNER/complete                    every record of this owner has been given its entries
"""

import heapq
import threading
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from typing import Literal

from aviary.api.batches.records import ROOT, Records
from aviary.storage.store import Damaged

Order = Literal["asc", "desc"]

_INVERTED = str.maketrans("0123456789abcdef", "fedcba9876543210")
_REPAIRED_AT_ONCE = 256


def _to_entry(digits: str, order: Order) -> str:
    """Return the relative path at which a file or batch id's hex digits are indexed.

    For "desc" the digits are inverted, so that a listing by name gives the newest first.
    """
    digits = digits.translate(_INVERTED) if order == "desc" else digits
    return f"{digits[:4]}/{digits[4:7]}/{digits[7:]}"


def _to_digits(entry: str, order: Order) -> str:
    """Return the hex digits of the file or batch id that is indexed at the relative path `entry`."""
    digits = entry.replace("/", "")
    return digits.translate(_INVERTED) if order == "desc" else digits


class Index:
    """Lists one kind of record by owner and group, in either order, a page at a time."""

    def __init__(
        self,
        records: Records,
        groups: Sequence[str],
        orders: Sequence[Order],
        read_group: Callable[[str, str], str | None],
    ) -> None:
        """Open the index that lists file or batch `records` by page, in each of `orders`.

        `groups` are the values that a list can filter by, such as file purposes. `read_group(owner, id)`
        returns a record's, or None if the record cannot be read.
        """
        self.records, self._store = records, records.store
        self._groups, self._orders, self._read_group = groups, orders, read_group
        self._repairing: dict[str, threading.Lock] = {}  # By owner.

    def add(self, owner: str, name: str, group: str) -> None:
        """Index a new file or batch under `group`. If it is the owner's first, mark the index complete."""
        self._add_entries(owner, name, group)
        if not self._is_complete(owner) and self.records.ids(owner, limit=2) == [name]:
            self._mark_complete(owner)

    def remove(self, owner: str, name: str, group: str | None) -> None:
        """Remove a file or batch from the index, under `group` (a file's purpose), or all if None."""
        for each in [group] if group else self._groups:
            for order in self._orders:
                self._store.delete(self._entry_path(owner, name, each, order))

    def ids(self, owner: str, group: str | None, order: Order, after: str | None, step: int) -> Iterator[str]:
        """Yield an owner's file or batch ids that follow the id `after`, in `order` of creation.

        `group` filters them, as by a file's purpose. `step` is how many to fetch at first. An incomplete
        index is repaired first.
        """
        if not self._is_complete(owner):
            self.repair(owner, only_if_incomplete=True)
        prefix = self.records.prefix
        start = _to_entry(after.removeprefix(prefix), order) if after else ""
        folders = [self._folder(owner, each, order) for each in self._groups if group in (None, each)]
        for entry in heapq.merge(*(self._entries(folder, start, step) for folder in folders)):
            yield prefix + _to_digits(entry, order)

    def repair(self, owner: str, *, only_if_incomplete: bool = False) -> None:
        """Make an owner's index match its stored files or batches, adding and removing entries.

        With `only_if_incomplete`, an index that is already marked complete is left alone.
        """
        with self._repairing.setdefault(owner, threading.Lock()):
            if only_if_incomplete and self._is_complete(owner):
                return
            if not (self._is_complete(owner) or self.records.ids(owner, limit=1)):
                return
            # Entries are listed first: they are written after their record, and deleted before it.
            indexed = [self._indexed_ids(owner, order) for order in self._orders]
            stored = set(self.records.ids(owner))
            for name in set[str]().union(*indexed) - stored:
                self._note_lost(owner, name)
            self._add_missing(owner, sorted(stored - set.intersection(*indexed)))
            if not self._is_complete(owner):
                self._mark_complete(owner)

    def _note_lost(self, owner: str, name: str) -> None:
        """Drop the entries of a record that is gone, and log its loss unless it has just been deleted."""
        entries = (self._entry_path(owner, name, group, self._orders[0]) for group in self._groups)
        if any(self._store.size(entry) is not None for entry in entries):
            self.records.damaged(name, Damaged(self.records.path(owner, name)))
        self.remove(owner, name, None)

    def _add_missing(self, owner: str, names: list[str]) -> None:
        """Index these records concurrently, skipping any that cannot be read."""

        def add(name: str) -> None:
            """Index one record, if its group can be read."""
            if group := self._read_group(owner, name):
                self._add_entries(owner, name, group)

        with ThreadPoolExecutor(self._store.CONCURRENCY) as pool:
            for start in range(0, len(names), _REPAIRED_AT_ONCE):
                list(pool.map(add, names[start : start + _REPAIRED_AT_ONCE]))

    def _add_entries(self, owner: str, name: str, group: str) -> None:
        """Write the index entries of a file or batch under `group`, one for each sort order."""
        for order in self._orders:
            # In a folder a copy is a link, which is ten times as quick as an empty file.
            self._store.copy(self.records.path(owner, name), self._entry_path(owner, name, group, order))

    def _indexed_ids(self, owner: str, order: Order) -> set[str]:
        """Return the ids that have an entry for `order`, in any group."""
        folders = (self._folder(owner, group, order) for group in self._groups)
        entries = (entry for folder in folders for entry in self._store.walk(folder))
        return {self.records.prefix + _to_digits(entry, order) for entry in entries}

    def _entries(self, folder: str, after: str, step: int) -> Iterator[str]:
        """Yield the paths in an index folder that sort after `after`, fetching `step` at first, then more."""
        while True:
            yield from (entries := self._store.walk(folder, after=after, limit=step))
            if len(entries) < step:
                return
            after, step = entries[-1], 2 * step  # More are needed if many records are expired or damaged.

    def _is_complete(self, owner: str) -> bool:
        """Return whether the owner's index has the marker that says that every record is in it."""
        return "complete" in self._store.names(self._root(owner))

    def _mark_complete(self, owner: str) -> None:
        """Record that all of the owner's records have been indexed."""
        self._store.write(f"{self._root(owner)}/complete", b"")

    def _root(self, owner: str) -> str:
        """Return the folder of the owner's index."""
        return f"{ROOT}/index/{self.records.kind}/{owner}"

    def _folder(self, owner: str, group: str, order: Order) -> str:
        """Return the folder of an owner's index entries for one `group` (a file's purpose) and sort order."""
        return f"{self._root(owner)}/{group}.{order}"

    def _entry_path(self, owner: str, name: str, group: str, order: Order) -> str:
        """Return the path of a record's entry for one group and order."""
        digits = name.removeprefix(self.records.prefix)
        return f"{self._folder(owner, group, order)}/{_to_entry(digits, order)}"

"""A rank's own copy of the block tables, which plans keep up to date, and the batches made from it."""

import numpy as np

from aviary.engine.plan import CacheChanges, StepPlan
from aviary.kernels.batch import BLOCK_TOKENS, Batch, blocks_for


class BlockTables:
    """The block tables of all running sequences, for each of some `groups` of layers, in one array."""

    def __init__(self, groups: int) -> None:
        """Start with no sequences. `groups` is the number of groups of layers."""
        self._tables = np.zeros((groups, 1, 1), np.int32)  # By group, row and column. It grows as needed.
        self._rows: dict[int, int] = {}  # Each sequence's row, by its id.
        self._free_rows: list[int] = []

    def update(self, changes: CacheChanges) -> None:
        """Write the new blocks into the tables, and free the rows of released sequences."""
        for sequence, group, first, blocks in changes.tables:
            if sequence not in self._rows:
                self._rows[sequence] = self._free_rows.pop() if self._free_rows else len(self._rows)
            row, end = self._rows[sequence], first + len(blocks)
            _, rows, columns = self._tables.shape
            if row >= rows or end > columns:
                more = (0, 0), (0, rows if row >= rows else 0), (0, end if end > columns else 0)
                self._tables = np.pad(self._tables, more)
            self._tables[group, row, first:end] = blocks
        self._free_rows += map(self._rows.pop, changes.released)

    def make_batch(self, plan: StepPlan) -> Batch:
        """Build the kernels' batch for a plan. It shares the plan's array of tokens."""
        if len(plan.tokens) == 1:
            return self._batch_of_one(plan)
        ids, firsts, counts, outputs, adapters = plan.sequences
        rows = np.fromiter(map(self._rows.__getitem__, ids.tolist()), np.intp, len(ids))
        starts = np.zeros(len(ids) + 1, np.int32)
        np.cumsum(counts, out=starts[1:])
        owners = np.repeat(np.arange(len(ids)), counts)
        token_rows = np.arange(len(owners), dtype=np.int32)
        positions = token_rows + (firsts - starts[:-1])[owners]
        tables = np.ascontiguousarray(self._tables[:, rows, : blocks_for(int(positions.max()) + 1)])
        slots = tables[:, owners, positions // BLOCK_TOKENS] * BLOCK_TOKENS + positions % BLOCK_TOKENS
        output_rows = token_rows[token_rows >= (starts[1:] - outputs)[owners]]
        return Batch(
            plan.tokens,
            positions,
            np.ascontiguousarray(slots),
            starts,
            tables,
            output_rows,
            adapters[owners],
            plan.states,
        )

    def _batch_of_one(self, plan: StepPlan) -> Batch:
        """Build the batch for a single token, with few numpy calls.

        A step leaves the processor's caches cold, and the general path would cost a lone stream 2%.
        """
        [[sequence], [position], _, [outputs], [adapter]] = plan.sequences.tolist()
        row, (column, offset) = self._rows[sequence], divmod(position, BLOCK_TOKENS)
        tables = self._tables[:, row : row + 1, : column + 1].copy()
        slots = [block * BLOCK_TOKENS + offset for block in tables[:, 0, column].tolist()]
        numbers = np.array([position, adapter, 0, 1, *slots], np.int32)
        return Batch(
            plan.tokens,
            numbers[:1],
            numbers[4:, None],
            numbers[2:4],
            tables,
            numbers[2 : 2 + outputs],
            numbers[1:2],
            plan.states,
        )

"""A batch, padded to one of the sizes that have been compiled."""

from typing import Any, NamedTuple

import numpy as np

from aviary.kernels.batch import Batch, blocks_for
from aviary.kernels.interface import BatchLimits

TILE_ROWS = 8  # Queries of one sequence that plain attention takes together.
NO_SLOT = np.iinfo(np.int32).max  # What is written there is dropped.


class Inputs(NamedTuple):
    tokens: Any
    positions: Any
    adapters: Any
    slots: Any  # [group, row]
    tables: Any  # [group, sequence, column]
    starts: Any
    lengths: Any  # Each sequence's length, including the tokens before this batch.
    tiles: Any  # Each query tile's first row and its sequence.
    counts: Any  # The number of sequences, and the number of tiles.
    output_rows: Any


def padded_sizes(most: int, growth: int) -> list[int]:
    """Return the batch sizes to compile, each `growth` times the last, up to the first to hold `most`.

    The last is cut to a multiple of 8 near `most`, unless it is the only one.
    """
    sizes = [16 if growth == 2 else 8]
    while sizes[-1] * growth < most:
        sizes.append(sizes[-1] * growth)
    return [*sizes, most + -most % 8] if most > sizes[0] else sizes


def empty_inputs(rows: int, outputs: int, groups: int, capacity: BatchLimits) -> Inputs:
    """Return a forward pass's input arrays, all padding, for `rows` tokens and `groups` KV cache groups."""
    sequences = min(rows, capacity.outputs)
    shapes = Inputs(
        tokens=rows,
        positions=rows,
        adapters=rows,
        slots=(groups, rows),
        tables=(groups, sequences, blocks_for(capacity.positions)),
        starts=sequences + 1,
        lengths=sequences,
        tiles=(rows // TILE_ROWS + sequences, 2),
        counts=2,
        output_rows=outputs,
    )
    inputs = Inputs(*(np.zeros(shape, np.int32) for shape in shapes))
    inputs.slots[:], inputs.adapters[:] = NO_SLOT, -1
    return inputs


def fill(inputs: Inputs, batch: Batch) -> Inputs:
    """Copy a batch into the front of padded inputs, and return them."""
    starts = batch.starts.tolist()
    tiles = [
        (row, index)
        for index, start in enumerate(starts[:-1])
        for row in range(start, starts[index + 1], TILE_ROWS)
    ]
    given = Inputs(
        batch.tokens,
        batch.positions,
        batch.adapters,
        batch.slots,
        batch.block_tables[:, :, : inputs.tables.shape[2]],
        batch.starts,
        batch.positions[batch.starts[1:] - 1] + 1,
        np.array(tiles),
        np.array([len(starts) - 1, len(tiles)]),
        batch.output_rows,
    )
    for padded, values in zip(inputs, given, strict=True):
        padded[tuple(map(slice, values.shape))] = values
    return inputs

"""Where a tensor lies in a GGUF file."""

from dataclasses import dataclass
from typing import Literal

import numpy as np
from numpy.typing import NDArray

Order = NDArray[np.int64]


@dataclass(frozen=True, slots=True)
class View:
    """One of our tensors, as some rows of one of the file's."""

    source: str
    shape: tuple[int, ...]
    rows: Order | None = None  # The source's row for each of ours. A stack's rows are counted end to end.
    first: int = 0  # Without `rows`, ours are those from this one on.
    columns: Order | None = None
    change: Literal["add one", "negative exponent", None] = None  # What the converter did to the values.
    below: "View | None" = None  # Its further rows, which the file keeps apart. `shape` counts only its own.
    latent_keys: "View | None" = None  # For kv_b_proj, each head's transposed keys. Its own rows are values.

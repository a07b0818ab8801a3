"""What the scheduler and the KV cache manager know of one stream of tokens."""

import struct
from collections.abc import MutableMapping
from dataclasses import dataclass, field
from hashlib import sha256

from aviary.kernels.batch import BLOCK_TOKENS

STRETCH_BLOCKS = 64  # Block hashes are memoized in runs of this length.


@dataclass(eq=False, slots=True)
class Sequence:
    """One stream of tokens, with its scheduling state and its block tables."""

    tokens: list[int]
    tenant: str = ""
    cache_scope: str = ""
    priority: int = 0
    background: bool = False
    is_offline: bool = False
    skip_cache: bool = False  # Set when every prompt token needs logits, so no prefix may be reused.
    generating: bool = False  # The last token was sampled, not given.
    placeholder: int = 0  # If negative, it stands for one more token, which the runner is still drawing.
    computed: int = 0
    cached_tokens: int | None = None  # The length of the prefix hit at its first admission.
    digests: list[bytes] = field(default_factory=list)
    # By block, the hashes of the images that begin in it.
    salts: dict[int, bytes] = field(default_factory=dict)
    whole_runs: tuple[range, ...] = ()  # Runs with bidirectional attention, which no step may split.
    usual_pause_s: float = 0  # The conversation's average wait for a tool's result, or 0 if unknown.

    # The cache manager sets the fields below at admission, and clears them at release.
    id: int = 0  # Its id in the runners, or 0 while it holds no blocks.
    tables: list[list[int]] = field(default_factory=list)  # A block table for each group of layers.
    # For each group, the leading blocks that have left its window, and are not held.
    passed: list[int] = field(default_factory=list)
    capacity: int = 0  # The number of tokens that every table has blocks for.
    published: int = 0  # How many leading blocks have been added to the prefix cache.
    states: dict[int, int] = field(default_factory=dict)  # Its recurrent layers' slots, by position.
    # Positions, in blocks, at which to checkpoint the state.
    landmarks: set[int] = field(default_factory=set)
    last_checkpoint: int = 0  # The position, in blocks, of the last state that was cached.

    @property
    def is_watched(self) -> bool:
        """Whether a client sees the gaps between its tokens."""
        return not (self.background or self.is_offline)

    @property
    def length(self) -> int:
        """The number of tokens, counting one that the device is still sampling."""
        return len(self.tokens) + (self.placeholder < 0)

    @property
    def is_decoding(self) -> bool:
        """Whether just one token is left to compute, and it was sampled rather than given."""
        uncomputed = len(self.tokens) - self.computed
        return uncomputed == 0 if self.placeholder else self.generating and uncomputed == 1

    def digest(self, block: int) -> bytes:
        """Return the prefix hash of the block at this index: of the scope, and all tokens and images so far.

        The block must be full, since the hash is memoized.
        """
        while len(self.digests) <= block:
            self.digests.append(self._hash_next(1))
        return self.digests[block]

    def recall_digests(self, known: MutableMapping[bytes, list[bytes]]) -> None:
        """Compute the sequence's block hashes in runs of `STRETCH_BLOCKS`, memoized in `known`.

        A long conversation is thus not hashed block by block again at each turn.
        """
        while (end := len(self.digests) + STRETCH_BLOCKS) * BLOCK_TOKENS <= len(self.tokens):
            if digests := known.get(stretch := self._hash_next(STRETCH_BLOCKS)):
                self.digests += digests
            else:
                self.digest(end - 1)
                known[stretch] = self.digests[-STRETCH_BLOCKS:]

    def _hash_next(self, blocks: int) -> bytes:
        """Return one hash of the next `blocks` unhashed blocks, chained to the last block hash."""
        first = len(self.digests)
        before = self.digests[-1] if first else sha256(self.cache_scope.encode()).digest()
        tokens = self.tokens[first * BLOCK_TOKENS : (first + blocks) * BLOCK_TOKENS]
        images = [self.salts.get(at, b"") for at in range(first, first + blocks)] if self.salts else []
        return sha256(b"".join([before, struct.pack(f"{len(tokens)}i", *tokens), *images])).digest()

    def fork(self) -> "Sequence":
        """Return a copy that holds no blocks."""
        owner = self.tenant, self.cache_scope, self.priority, self.background, self.is_offline
        return Sequence(
            self.tokens.copy(),
            *owner,
            self.skip_cache,
            self.generating,
            cached_tokens=self.cached_tokens,
            digests=self.digests.copy(),
            salts=self.salts,
            whole_runs=self.whole_runs,
        )

"""What the scheduler and the KV cache manager know of one stream of tokens."""

from array import array
from dataclasses import dataclass, field
from hashlib import sha256

from aviary.kernels.batch import BLOCK_TOKENS


@dataclass(eq=False, slots=True)
class Sequence:
    tokens: list[int]
    tenant: str = ""
    cache_scope: str = ""
    priority: int = 0
    background: bool = False
    skip_cache: bool = False  # Every prompt token needs logits.
    generating: bool = False  # The last token was sampled, not given.
    placeholder: int = 0  # If negative, it stands for one more token, which the runner is still drawing.
    computed: int = 0
    cached_tokens: int | None = None  # Found in the cache at the first admission.
    digests: list[bytes] = field(default_factory=list)
    salts: dict[int, bytes] = field(
        default_factory=dict
    )  # By block, the hashes of the images that begin in it.
    whole_runs: tuple[range, ...] = ()  # Tokens that see each other, and so cannot be cut between steps.

    # The cache manager's, from an admission to the release that follows it.
    id: int = 0  # What runners know it by. 0 while it holds nothing.
    tables: list[list[int]] = field(default_factory=list)  # For each group of layers.
    passed: list[int] = field(default_factory=list)  # How many of each table's first blocks it does not hold.
    room: int = 0  # The tokens that every table covers.
    published: int = 0  # In blocks.
    states: dict[int, int] = field(default_factory=dict)  # Its recurrent layers' slots, by position.
    landmarks: set[int] = field(default_factory=set)  # In blocks, where a state is most worth keeping.
    last_kept: int = 0  # In blocks.

    @property
    def length(self) -> int:
        return len(self.tokens) + (self.placeholder < 0)

    def digest(self, block: int) -> bytes:
        """It covers the scope, the block's tokens and all before them."""
        while (index := len(self.digests)) <= block:
            before = self.digests[-1] if index else sha256(self.cache_scope.encode()).digest()
            tokens = array("i", self.tokens[index * BLOCK_TOKENS : (index + 1) * BLOCK_TOKENS])
            self.digests.append(sha256(before + tokens.tobytes() + self.salts.get(index, b"")).digest())
        return self.digests[block]

    def fork(self) -> "Sequence":
        """Return a copy that holds no blocks."""
        owner = self.tenant, self.cache_scope, self.priority, self.background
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

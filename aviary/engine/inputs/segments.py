"""Tokenizes only the new part of a conversation, by remembering the tokens of its earlier segments.

A tokenizer splits a text at its added tokens before it does anything else. So a segment that runs from one
added token to another has the same tokens wherever it stands, even if a template rewrites earlier turns.
"""

import re
import threading
from collections.abc import Callable, Collection, Iterator
from hashlib import sha256

from cachetools import LRUCache
from tokenizers import AddedToken, Tokenizer

from aviary.engine.request import Tokens

SEGMENT_CHARACTERS = 2048  # The least size of each segment but the last, so there are few to look up.
CACHE_BYTES = 64 << 20
_TOKEN_BYTES, _ENTRY_BYTES = 8, 400


class SegmentCache:
    """A thread-safe LRU cache of the tokens of prompt segments."""

    def __init__(
        self, tokenizer: Tokenizer, markers: Collection[str], encode: Callable[[str, int | None], Tokens]
    ) -> None:
        """Create the cache. Segments start at `markers`, the added tokens that separate turns.

        `encode` must not add special tokens.
        """
        boundaries = "|".join(map(re.escape, _safe_boundaries(tokenizer, markers)))
        self._boundary = re.compile(boundaries) if boundaries else None
        self._encode = encode
        self._tokens: LRUCache[bytes, Tokens] = LRUCache(CACHE_BYTES, _size_in_bytes)
        self._ids: dict[int, int] = {}  # One object for each id, not one for each token.
        self._lock = threading.Lock()

    def encode(self, text: str, scope: str, max_tokens: int | None) -> list[int]:
        """Tokenize a text without special tokens, reusing and caching its segments under `scope`.

        It may stop once it has more than `max_tokens` tokens.
        """
        tokens: list[int] = []
        salt = sha256(scope.encode(errors="surrogatepass")).digest()
        for segment in self._split(text):
            key = sha256(salt + segment.encode(errors="surrogatepass")).digest()
            with self._lock:
                known = self._tokens.get(key)
            own = known or self._encode(segment, None if max_tokens is None else max_tokens - len(tokens))
            tokens += own
            if max_tokens is not None and len(tokens) > max_tokens:
                break  # The segment may be cut short, so it is not kept.
            if not known and _size_in_bytes(own) <= CACHE_BYTES:
                with self._lock:
                    self._tokens[key] = tuple(map(self._ids.setdefault, own, own))
        return tokens

    def _split(self, text: str) -> Iterator[str]:
        """Yield a text in segments of at least `SEGMENT_CHARACTERS`, each cut just before a special token."""
        start = 0
        while self._boundary and (found := self._boundary.search(text, start + SEGMENT_CHARACTERS)):
            yield text[start : found.start()]
            start = found.start()
        yield text[start:]


def _size_in_bytes(tokens: Tokens) -> int:
    """Estimate the memory of a cache entry with these tokens."""
    return _ENTRY_BYTES + _TOKEN_BYTES * len(tokens)


def _safe_boundaries(tokenizer: Tokenizer, markers: Collection[str]) -> list[str]:
    """Return the special tokens in `markers` at which a text can be split without changing its tokens."""
    added = tokenizer.get_added_tokens_decoder().values()
    texts = [token.content for token in added]

    def is_always_matched(token: AddedToken) -> bool:
        """Return whether this tokenizer finds a token wherever its text is, and leaves the text before alone.

        A token that strips the spaces after it still qualifies.
        """
        is_plain_text = token.special and tokenizer.encode_special_tokens
        may_be_rewritten = token.normalized and tokenizer.normalizer is not None
        return not (is_plain_text or may_be_rewritten or token.single_word or token.lstrip)

    def may_overlap_another(marker: str) -> bool:
        """Return whether a marker's text could share characters with another added token's."""
        starts = tuple(marker[:at] for at in range(1, len(marker)))
        ends = tuple(marker[at:] for at in range(1, len(marker)))
        return any(
            text.endswith(starts) or text.startswith(ends) or (marker in text and marker != text)
            for text in texts
        )

    return [
        token.content
        for token in added
        if token.content in markers
        # A first letter or space could be taken by, or affect, the token before.
        and re.match(r"[^\w\s]", token.content)
        and is_always_matched(token)
        and not may_overlap_another(token.content)
    ]

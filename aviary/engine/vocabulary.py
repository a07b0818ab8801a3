"""The bytes that each token stands for. With them, detokenizing needs no look back."""

import json
import re
from collections.abc import Callable, Iterable
from dataclasses import dataclass
from typing import Any

from tokenizers import Tokenizer

_BYTE_TOKEN = re.compile(r"<0x([0-9A-Fa-f]{2})>")


@dataclass(frozen=True, slots=True, kw_only=True)
class Vocabulary:
    pieces: tuple[bytes, ...]  # One for each of the model's logits.
    special: frozenset[int]
    end_tokens: frozenset[int]
    marks_words: bool  # Words carry a leading space, which a text's first word drops.
    tokenizer_json: str

    def decode(self, tokens: Iterable[int], *, keep_special: bool = False) -> str:
        """Return the text of some tokens, without the special ones unless `keep_special`."""
        pieces = (self.pieces[token] for token in tokens if keep_special or token not in self.special)
        text = b"".join(pieces).decode(errors="replace")
        return text.removeprefix(" ") if self.marks_words else text


def read_vocabulary(tokenizer: Tokenizer, size: int, end_tokens: Iterable[int]) -> Vocabulary:
    """Build a tokenizer's table of token bytes, with a row for each of the model's `size` logits."""
    description = tokenizer.to_str()
    decoder = json.loads(description).get("decoder") or {"type": "None"}
    steps = {step["type"]: step for step in decoder.get("decoders", [decoder])}
    spell = _speller(steps)
    pieces = [spell(tokenizer.id_to_token(token) or "") for token in range(size)]
    added = {token: entry for token, entry in tokenizer.get_added_tokens_decoder().items() if token < size}
    if "ByteLevel" in steps:
        for token, entry in added.items():
            pieces[token] = entry.content.encode()
    return Vocabulary(
        pieces=tuple(pieces),
        special=frozenset(token for token, entry in added.items() if entry.special),
        end_tokens=frozenset(token for token in end_tokens if 0 <= token < size),
        marks_words=bool({"Strip", "WordPiece"} & steps.keys())
        or steps.get("Metaspace", {}).get("prepend_scheme", "never") != "never",
        tokenizer_json=description,
    )


def _speller(steps: dict[str, Any]) -> Callable[[str], bytes]:
    """Return a function from a token's text to its bytes, for a tokenizer with these decoder steps."""
    if "ByteLevel" in steps:
        # Printable bytes stand for themselves. The others take the characters from U+0100 on, in order.
        hidden = [*range(33), *range(127, 161), 173]
        to_latin1 = {256 + index: byte for index, byte in enumerate(hidden)}
        return lambda token: token.translate(to_latin1).encode("latin-1", errors="replace")
    if "WordPiece" in steps:
        prefix = steps["WordPiece"]["prefix"]
        return lambda token: (
            token.removeprefix(prefix) if token.startswith(prefix) else f" {token}"
        ).encode()

    def spell(token: str) -> bytes:
        """Return a SentencePiece token's bytes: a fallback byte, or its text with spaces restored."""
        byte = _BYTE_TOKEN.fullmatch(token) if "ByteFallback" in steps else None
        return bytes.fromhex(byte[1]) if byte else token.replace("▁", " ").encode()

    return spell

"""Tokenizes a long text a window at a time. The library takes hundreds of bytes for each character at once.

Each window begins at a token near the end of the one before. The two are joined where they agree on a run of
tokens and their places, away from both their edges, so the tokens are those of the whole text.
"""

from collections.abc import Iterator

from tokenizers import Encoding, Tokenizer

WINDOW_CHARACTERS = 1 << 16
_RUN_TOKENS = 64  # The length of a window's untrusted edge, and of the run on which two must agree.


def encode_in_windows(tokenizer: Tokenizer, text: str) -> Iterator[list[int]]:
    """Yield a text's tokens in parts, without the special ones that the tokenizer would add."""
    for window, own, _ in _windows(tokenizer, text):
        yield window.ids[own]


def locate_in_windows(tokenizer: Tokenizer, text: str) -> Iterator[tuple[int, int, int]]:
    """Yield a text's tokens one by one, each with the characters where it starts and stops."""
    for window, own, shift in _windows(tokenizer, text):
        for token, (start, stop) in zip(window.ids[own], window.offsets[own], strict=True):
            yield token, shift + start, shift + stop


def _windows(tokenizer: Tokenizer, text: str) -> Iterator[tuple[Encoding, slice, int]]:
    """Tokenize a long text in overlapping windows, whose joined tokens are those of the whole text.

    Yield each window's encoding, the slice of its tokens to keep, and its character offset in the text.
    """

    def encode(start: int, stop: int) -> Encoding:
        """Tokenize the text's characters from `start` to `stop`."""
        # Unlike `encode`, this lets other threads run meanwhile.
        return tokenizer.encode_batch([text[start:stop]], add_special_tokens=False)[0]

    start, stop, given = 0, WINDOW_CHARACTERS, 0  # `given` counts the window's tokens that have gone out.
    window = encode(start, stop)
    while stop < len(text):
        joint = len(window) - 2 * _RUN_TOKENS
        if joint - _RUN_TOKENS > given:
            shift = _span(window, joint - _RUN_TOKENS)[0]
            following = encode(start + shift, stop + WINDOW_CHARACTERS)
            if (same := _find_run(window, joint, following, shift)) is not None:
                yield window, slice(given, joint), start
                start, stop, given, window = start + shift, stop + WINDOW_CHARACTERS, same, following
                continue
        stop += stop - start  # Double the window: it has few tokens, or they depend on text far away.
        window = encode(start, stop)
    yield window, slice(given, None), start


def _span(encoding: Encoding, token: int, shift: int = 0) -> tuple[int, int]:
    """Return the characters where a token of an encoding starts and stops, plus `shift`."""
    start, stop = encoding.token_to_chars(token) or (0, 0)
    return start + shift, stop + shift


def _find_run(window: Encoding, joint: int, following: Encoding, shift: int) -> int | None:
    """Find where two overlapping windows of a text agree on their tokens, so that they can be joined.

    Return the index in `following` of the `_RUN_TOKENS` tokens that `window` has from index `joint`, at the
    same characters, or None. `following` starts `shift` characters after `window`.
    """
    run, ids = window.ids[joint : joint + _RUN_TOKENS], following.ids[: 4 * _RUN_TOKENS]
    spans = [_span(window, joint + at) for at in range(_RUN_TOKENS)]
    for first in range(len(ids) - _RUN_TOKENS + 1):
        if ids[first : first + _RUN_TOKENS] == run and all(
            _span(following, first + at, shift) == span for at, span in enumerate(spans)
        ):
            return first
    return None

"""Drafts by looking for the text's last tokens earlier in it."""

from array import array

from aviary.engine.core.generation import Generation

_NGRAM_SIZES = (8, 4, 3, 2)


def look_up(tokens: list[int], count: int) -> list[int]:
    """Return what followed the last time that the text ended as it does now."""
    text = array("I", tokens).tobytes().decode("utf-32-le", "surrogatepass")  # One character a token.
    for size in _NGRAM_SIZES:
        if (found := text.rfind(text[-size:], 0, len(text) - 1)) >= 0:
            following = tokens[found + size : found + size + count]
            return (following * count)[:count]  # A match near the end is a loop.
    return []


class NgramProposer:
    least_odds = 0.05

    def observe(self, runs: list[tuple[Generation, int, int]]) -> None:
        """The tokens are all that it needs."""

    def propose(self, wanted: dict[Generation, int]) -> dict[Generation, list[int]]:
        return {
            generation: look_up(generation.sequence.tokens, count) for generation, count in wanted.items()
        }

    def progress(self) -> int:
        return 0

"""Fill in the middle: a prompt with a text before the answer, and one after it."""

from typing import NamedTuple

from aviary.engine.inputs.tokenizer import ModelTokenizer
from aviary.errors import UnsupportedParameter


class _Marks(NamedTuple):
    """One model family's fill-in-the-middle tokens, and their order."""

    prefix: str
    suffix: str
    middle: str | None
    suffix_first: bool = False


_KNOWN = (
    _Marks("<|fim_prefix|>", "<|fim_suffix|>", "<|fim_middle|>"),  # Qwen, CodeGemma, Granite 4
    _Marks("<fim_prefix>", "<fim_suffix>", "<fim_middle>"),  # StarCoder
    _Marks("<fim-prefix>", "<fim-suffix>", "<fim-middle>"),  # SantaCoder
    _Marks("<｜fim▁begin｜>", "<｜fim▁hole｜>", "<｜fim▁end｜>"),  # noqa: RUF001
    _Marks("<|code_prefix|>", "<|code_suffix|>", "<|code_middle|>"),  # GLM
    _Marks("▁<PRE>", "▁<SUF>", "▁<MID>"),  # Code Llama
    _Marks("<[fim-prefix]>", "<[fim-suffix]>", "<[fim-middle]>", suffix_first=True),  # Seed-Coder
    _Marks("[PREFIX]", "[SUFFIX]", None, suffix_first=True),  # Codestral
)
_ENDS = (
    "<|endoftext|>",
    "<|fim_pad|>",
    "<fim_pad>",
    "<|file_sep|>",
    "<file_sep>",
    "<|file_separator|>",
    "▁<EOT>",
)


class Infill:
    """Writes fill-in-the-middle prompts with a model's own tokens."""

    def __init__(self, tokenizer: ModelTokenizer) -> None:
        """Find the tokenizer's fill-in-the-middle tokens, or raise UnsupportedParameter."""
        added = tokenizer.added_tokens
        marks = next((each for each in _KNOWN if all(name in added for name in each[:3] if name)), None)
        if not marks:
            raise UnsupportedParameter(
                "suffix needs fill-in-the-middle tokens, which this model lacks. Use a code model.",
                param="suffix",
            )
        self._marks = marks
        self.end_tokens = tuple(added[name] for name in (*marks[:3], *_ENDS) if name and name in added)

    def write(self, prefix: str, suffix: str) -> str:
        """Return the fill-in-the-middle prompt for the text between `prefix` and `suffix`."""
        marks = self._marks
        before, after = (marks.prefix, prefix), (marks.suffix, suffix)
        return "".join([*(after + before if marks.suffix_first else before + after), marks.middle or ""])

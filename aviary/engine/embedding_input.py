"""What sentence-transformers does to a text before it tokenizes it."""

from aviary.engine.tokenizer import ModelTokenizer
from aviary.modeling.embedding_spec import EmbeddingSpec


class EmbeddingInput:
    def __init__(self, spec: EmbeddingSpec, tokenizer: ModelTokenizer) -> None:
        self._spec, self._unpooled = spec, 0
        if spec.prefix and not spec.pools_prefix and (tokens := tokenizer.encode(self.text(""))):
            # A closing token, such as [SEP], moves to the end of the whole text.
            self._unpooled = len(tokens) - (tokens[-1] in tokenizer.vocabulary.special)

    def text(self, given: str) -> str:
        text = self._spec.prefix + given
        return text.lower() if self._spec.lower_case else text

    def unpooled(self, length: int) -> int:
        """A short text may merge into the prefix's last token, and something must be left to pool."""
        return min(self._unpooled, length - 1)

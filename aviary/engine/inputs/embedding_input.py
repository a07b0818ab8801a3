"""What sentence-transformers does to a text before it tokenizes it."""

from aviary.engine.inputs.tokenizer import ModelTokenizer
from aviary.modeling.pretrained.embedding_spec import EmbeddingSpec


class EmbeddingInput:
    def __init__(self, spec: EmbeddingSpec, tokenizer: ModelTokenizer) -> None:
        self.prefix, self._unpooled = spec.prefix, 0
        if spec.lower_case:
            tokenizer.ignore_case()
        if spec.prefix and not spec.pools_prefix and (tokens := tokenizer.encode(spec.prefix)):
            # A closing token, such as [SEP], moves to the end of the whole text.
            self._unpooled = len(tokens) - (tokens[-1] in tokenizer.vocabulary.special)

    def unpooled(self, length: int) -> int:
        """A short text may merge into the prefix's last token, and something must be left to pool."""
        return min(self._unpooled, length - 1)

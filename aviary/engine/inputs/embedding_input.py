"""What sentence-transformers does to a text before it tokenizes it."""

from collections.abc import Iterable

from aviary.engine.inputs.tokenizer import ModelTokenizer
from aviary.engine.request import Prompt
from aviary.modeling.pretrained.embedding_spec import EmbeddingSpec

FOREIGN_IDS_ADVICE = (
    "They may be another tokenizer's. Send texts: with LangChain's OpenAIEmbeddings, "
    "set check_embedding_ctx_length=False."
)


class EmbeddingInput:
    def __init__(self, spec: EmbeddingSpec, tokenizer: ModelTokenizer) -> None:
        self.prefix, self._unpooled = spec.prefix, 0
        self._marks = set(tokenizer.encode(""))
        if spec.lower_case:
            tokenizer.ignore_case()
        if spec.prefix and not spec.pools_prefix and (tokens := tokenizer.encode(spec.prefix)):
            # A closing token, such as [SEP], moves to the end of the whole text.
            self._unpooled = len(tokens) - (tokens[-1] in tokenizer.vocabulary.special)

    def warnings(self, prompts: Iterable[Prompt]) -> tuple[str, ...]:
        if any(isinstance(prompt, tuple) and not self._marks <= set(prompt) for prompt in prompts):
            return (f"The token ids lack the marks that this model's tokenizer adds. {FOREIGN_IDS_ADVICE}",)
        return ()

    def unpooled(self, length: int) -> int:
        """A short text may merge into the prefix's last token, and something must be left to pool."""
        return min(self._unpooled, length - 1)

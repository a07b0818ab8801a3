"""What sentence-transformers does to a text before it tokenizes it."""

from collections.abc import Iterable

from aviary.engine.inputs.tokenizer import ModelTokenizer
from aviary.engine.request import Prompt
from aviary.errors import InvalidRequest
from aviary.modeling.pretrained.embedding_spec import EmbeddingSpec

FOREIGN_IDS_ADVICE = (
    "They may be another tokenizer's. Send texts: with LangChain's OpenAIEmbeddings, "
    "set check_embedding_ctx_length=False."
)


# Cohere's and Voyage's names for them, and those that checkpoints use.
_PROMPT_NAMES = {
    "query": ("query", "search_query"),
    "document": ("document", "search_document", "passage", "corpus"),
}


class EmbeddingInput:
    def __init__(self, spec: EmbeddingSpec, tokenizer: ModelTokenizer) -> None:
        self._spec, self._tokenizer, self._marks = spec, tokenizer, set(tokenizer.encode(""))
        if spec.lower_case:
            tokenizer.ignore_case()

    def prefix(self, input_type: str | None) -> str:
        prompts = self._spec.prompts
        if input_type is None or input_type in prompts:
            return prompts[input_type] if input_type else self._spec.prefix
        if names := next((names for names in _PROMPT_NAMES.values() if input_type in names), None):
            return next((prompts[name] for name in names if prompts.get(name)), self._spec.prefix)
        known = ", ".join(dict.fromkeys([*_PROMPT_NAMES, *prompts]))
        raise InvalidRequest(f"input_type must be one of: {known}.", param="input_type")

    def warnings(self, prompts: Iterable[Prompt]) -> tuple[str, ...]:
        if any(isinstance(prompt, tuple) and not self._marks <= set(prompt) for prompt in prompts):
            return (f"The token ids lack the marks that this model's tokenizer adds. {FOREIGN_IDS_ADVICE}",)
        return ()

    def unpooled(self, prefix: str, length: int) -> int:
        if not prefix or self._spec.pools_prefix or not (tokens := self._tokenizer.encode(prefix)):
            return 0
        # A closing token, such as [SEP], moves to the end of the whole text. A short text may merge into the
        # prefix's last token, and something must be left to pool.
        return min(len(tokens) - (tokens[-1] in self._tokenizer.vocabulary.special), length - 1)

"""What sentence-transformers does to a text before it tokenizes it."""

from collections.abc import Iterable

from aviary.engine.inputs.tokenizer import Beginning, ModelTokenizer
from aviary.engine.request import Prompt, Tokens
from aviary.errors import InvalidRequest, UnsupportedParameter
from aviary.modeling.pretrained.embedding_spec import EmbeddingSpec

FOREIGN_IDS_ADVICE = (
    "They may be another tokenizer's. Send texts: with LangChain's OpenAIEmbeddings, "
    "set check_embedding_ctx_length=False."
)


# For each kind of input, Cohere's and Voyage's names for it, and those that checkpoints use.
_PROMPT_NAMES = {
    "query": ("query", "search_query"),
    "document": ("document", "search_document", "passage", "corpus"),
}


class EmbeddingInput:
    """Applies an embedding model's prefixes, casing, truncation and output widths."""

    def __init__(self, spec: EmbeddingSpec, tokenizer: ModelTokenizer) -> None:
        """Keep a model's embedding spec, and switch `tokenizer` to lower case if the spec says so."""
        self._spec, self._tokenizer, self._frame = spec, tokenizer, tokenizer.find_frame(is_pair=False)
        if spec.lower_case:
            tokenizer.ignore_case()

    def prefix(self, input_type: str | None) -> str:
        """Return the instruction that the model puts before a text of this `input_type`."""
        prompts = self._spec.prompts
        if input_type is None or input_type in prompts:
            return prompts[input_type] if input_type else self._spec.prefix
        if names := next((names for names in _PROMPT_NAMES.values() if input_type in names), None):
            return next((prompts[name] for name in names if prompts.get(name)), self._spec.prefix)
        known = ", ".join(dict.fromkeys([*_PROMPT_NAMES, *prompts]))
        raise InvalidRequest(f"input_type must be one of: {known}.", param="input_type")

    def shortened_width(self, dimensions: int | None) -> int | None:
        """Validate a request's `dimensions`, and return it, or None if the vectors stay whole."""
        width, shorter = self._spec.width, self._spec.shorter_widths
        if dimensions in (None, width):
            return None
        if dimensions in shorter:
            return dimensions
        if not shorter:
            allowed = f"{width}: shortening suits only models whose config has is_matryoshka"
        elif len(shorter) == width - 1:
            allowed = f"at most {width}"
        else:
            allowed = f"one of {', '.join(map(str, [*shorter, width]))}"
        raise UnsupportedParameter(f"dimensions must be {allowed}.", param="dimensions")

    def truncate(self, text: str | Tokens, max_tokens: int) -> Beginning:
        """Return an input's first `max_tokens` tokens, and whether it was cut.

        A text is tokenized, and keeps the special tokens around it.
        """
        if isinstance(text, tuple):
            return Beginning(text[:max_tokens], is_cut=len(text) > max_tokens)
        tokens, is_cut = self._tokenizer.encode_beginning(text, max(max_tokens - self._frame.size, 1))
        return Beginning(self._frame.before + tokens + self._frame.after, is_cut)

    def warnings(self, prompts: Iterable[Prompt]) -> tuple[str, ...]:
        """Return a warning if some token-id prompts lack this tokenizer's special tokens."""
        marks = {*self._frame.before, *self._frame.after}
        if any(isinstance(prompt, tuple) and not marks <= set(prompt) for prompt in prompts):
            return (f"The token ids lack the marks that this model's tokenizer adds. {FOREIGN_IDS_ADVICE}",)
        return ()

    def count_unpooled(self, prefix: str) -> int:
        """Return how many tokens of the instruction `prefix` to leave out of an embedding's pooling.

        That is 0 for a model that pools its prefix too.
        """
        if not prefix or self._spec.pools_prefix or not (tokens := self._tokenizer.encode(prefix)):
            return 0
        # A closing token, such as [SEP], moves to the end of the whole text.
        return len(tokens) - (tokens[-1] in self._tokenizer.vocabulary.special)

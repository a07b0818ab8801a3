"""Turns a query and its documents into what a reranker reads. What is too long is cut."""

import re
from collections.abc import Iterable, Iterator
from typing import NamedTuple

from aviary.engine.inputs.tokenizer import ModelTokenizer
from aviary.engine.request import Request, Tokens
from aviary.errors import ContextTooLong
from aviary.modeling.pretrained.rerank_spec import QWEN_INSTRUCTION, RerankSpec


class Pair(NamedTuple):
    tokens: Tokens
    is_cut: bool
    first_text: int = 0  # As in `Job`.


class PairInput:
    """Tokenizes a reranker's inputs: as a pair of texts, or inside the model's prompt."""

    def __init__(self, spec: RerankSpec, tokenizer: ModelTokenizer) -> None:
        self._prompt, self._tokenizer = spec.prompt or "", tokenizer
        self._frame = tokenizer.find_frame(is_pair=True)
        self.takes_instruction, self.gives_logits = "{instruction}" in self._prompt, not spec.sigmoid

    def encode(self, request: Request, max_tokens: int) -> Iterator[Pair]:
        """Yield the tokens of the query paired with each document, cut to `max_tokens` tokens."""
        documents, per_document = list(map(str, request.prompts)), request.document_tokens or max_tokens
        groups = [documents] if len(request.queries) == 1 else [[document] for document in documents]
        for query, own in zip(request.queries, groups, strict=True):
            if self._prompt:
                yield from self._fill_prompt(query, own, request.instruction, max_tokens, per_document)
            else:
                yield from self._join(query, own, max_tokens, per_document)

    def _join(
        self, query: str, documents: Iterable[str], max_tokens: int, per_document: int
    ) -> Iterator[Pair]:
        """Yield a cross-encoder's tokens for the query with each document, as in [CLS] a [SEP] b [SEP].

        A document has at most `per_document` tokens. To fit `max_tokens`, the longer text is cut first.
        """
        frame, encode = self._frame, self._tokenizer.encode_beginning
        budget = max(max_tokens - frame.size, 2)
        first, is_query_cut = encode(query, budget)
        for document in documents:
            second, is_document_cut = encode(document, min(per_document, budget))
            half = (budget + (len(first) > len(second))) // 2  # The longer one gets an odd token.
            query_tokens = min(len(first), max(half, budget - len(second)))
            yield Pair(
                frame.before
                + first[:query_tokens]
                + frame.between
                + second[: budget - query_tokens]
                + frame.after,
                is_cut=is_query_cut or is_document_cut or len(first) + len(second) > budget,
                first_text=0 if frame.with_first is None else frame.with_first + query_tokens,
            )

    def _fill_prompt(
        self,
        query: str,
        documents: Iterable[str],
        instruction: str | None,
        max_tokens: int,
        per_document: int,
    ) -> Iterator[Pair]:
        """Yield the model's prompt with the query and each document in it. Only the document is cut."""
        encode, values = (
            self._tokenizer.encode_beginning,
            {"query": query, "instruction": instruction or QWEN_INSTRUCTION},
        )
        before, _, after = (
            re.sub(r"\{(query|instruction)\}", lambda found: values[found[1]], part)
            for part in self._prompt.partition("{document}")
        )
        # A last space belongs to the document's first token.
        opening, closing = encode(before.removesuffix(" "), max_tokens), encode(after, max_tokens)
        budget = max_tokens - len(opening.tokens) - len(closing.tokens)
        if budget <= 0 or opening.is_cut or closing.is_cut:
            raise ContextTooLong(
                f"The query leaves a document no room in {max_tokens} tokens. Shorten it.", param="query"
            )
        for document in documents:
            tokens, is_cut = encode(before + document, len(opening.tokens) + min(per_document, budget))
            yield Pair(tokens + closing.tokens, is_cut)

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
    def __init__(self, spec: RerankSpec, tokenizer: ModelTokenizer) -> None:
        self._prompt, self._tokenizer = spec.prompt or "", tokenizer
        self._frame = tokenizer.find_frame(is_pair=True)
        self.takes_instruction, self.gives_logits = "{instruction}" in self._prompt, not spec.sigmoid

    def encode(self, request: Request, most: int) -> Iterator[Pair]:
        """Yield the tokens of the query paired with each document, cut to `most` tokens."""
        documents, per_document = list(map(str, request.prompts)), request.document_tokens or most
        groups = [documents] if len(request.queries) == 1 else [[each] for each in documents]
        for query, own in zip(request.queries, groups, strict=True):
            if self._prompt:
                yield from self._fill_prompt(query, own, request.instruction, most, per_document)
            else:
                yield from self._join(query, own, most, per_document)

    def _join(self, query: str, documents: Iterable[str], most: int, per_document: int) -> Iterator[Pair]:
        """Put both texts between the tokenizer's special tokens. The longer is cut first."""
        frame, encode = self._frame, self._tokenizer.encode_beginning
        room = max(most - frame.size, 2)
        first, is_query_cut = encode(query, room)
        for document in documents:
            second, is_document_cut = encode(document, min(per_document, room))
            half = (room + (len(first) > len(second))) // 2  # The longer one gets an odd token.
            kept = min(len(first), max(half, room - len(second)))
            yield Pair(
                frame.before + first[:kept] + frame.between + second[: room - kept] + frame.after,
                is_cut=is_query_cut or is_document_cut or len(first) + len(second) > room,
                first_text=0 if frame.with_first is None else frame.with_first + kept,
            )

    def _fill_prompt(
        self, query: str, documents: Iterable[str], instruction: str | None, most: int, per_document: int
    ) -> Iterator[Pair]:
        """Write both texts into the model's prompt. Only the document is cut."""
        encode, values = (
            self._tokenizer.encode_beginning,
            {"query": query, "instruction": instruction or QWEN_INSTRUCTION},
        )
        before, _, after = (
            re.sub(r"\{(query|instruction)\}", lambda found: values[found[1]], part)
            for part in self._prompt.partition("{document}")
        )
        # A last space belongs to the document's first token.
        opening, closing = encode(before.removesuffix(" "), most), encode(after, most)
        room = most - len(opening.tokens) - len(closing.tokens)
        if room <= 0 or opening.is_cut or closing.is_cut:
            raise ContextTooLong(
                f"The query leaves a document no room in {most} tokens. Shorten it.", param="query"
            )
        for document in documents:
            tokens, is_cut = encode(before + document, len(opening.tokens) + min(per_document, room))
            yield Pair(tokens + closing.tokens, is_cut)

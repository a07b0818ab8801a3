"""Turns a query and a document into what a reranker reads. What is too long is cut."""

import re

from aviary.engine.inputs.tokenizer import ModelTokenizer
from aviary.engine.request import Tokens
from aviary.errors import ContextTooLong
from aviary.modeling.pretrained.rerank_spec import QWEN_INSTRUCTION, RerankSpec


class PairInput:
    def __init__(self, spec: RerankSpec, tokenizer: ModelTokenizer) -> None:
        self._prompt, self._tokenizer = spec.prompt, tokenizer
        self.takes_instruction = "{instruction}" in (spec.prompt or "")

    def encode(self, query: str, document: str, instruction: str | None, most: int) -> tuple[Tokens, int]:
        """Returns the tokens, and a job's `first_text`."""
        if not self._prompt:
            return self._tokenizer.encode_pair(query, document, most)
        values = {"query": query, "instruction": instruction or QWEN_INSTRUCTION}
        before, _, after = (
            re.sub(r"\{(query|instruction)\}", lambda found: values[found[1]], part)
            for part in self._prompt.partition("{document}")
        )
        longest = most * self._tokenizer.longest_piece
        opening, body, closing = (
            self._tokenizer.encode(text[:longest], add_special_tokens=False)
            for text in (before, before + document, after)
        )
        if len(opening) + len(closing) >= most:
            raise ContextTooLong(
                f"The query leaves a document no room in {most} tokens. Shorten it.", param="query"
            )
        return body[: most - len(closing)] + closing, 0

"""Cohere's and Jina's rerank, and vLLM's score."""

import math
import secrets
import time
from collections.abc import Mapping
from typing import Annotated, Any, ClassVar

import numpy as np
from fastapi import Response
from pydantic import Field

from aviary.api.bodies import Body, Refusal
from aviary.api.call import Call
from aviary.api.routing import CurrentCall, new_router
from aviary.api.truncation import note_truncated
from aviary.api.wire.encoding import Json, LazyArray, json_response
from aviary.config.base import Count, PositiveCount
from aviary.config.schema import Truncation
from aviary.engine.request import Prepared, Request
from aviary.errors import InvalidRequest

MAX_DOCUMENTS = 2048
_Many = Field(min_length=1, max_length=MAX_DOCUMENTS, fail_fast=True)

router = new_router()


class _Scoring(Body):
    model: str
    instruction: str | None = None
    truncate_prompt_tokens: Truncation | None = None


class RerankBody(_Scoring):
    IGNORED: ClassVar[tuple[str, ...]] = ("user", "priority")
    REFUSED: ClassVar[Mapping[str, Refusal]] = {
        "max_chunks_per_doc": Refusal("a long document is cut, and not split", (1,)),
        "rank_fields": Refusal("only a document's text is ranked", ([], ["text"])),
    }

    query: str
    documents: Annotated[list[str | dict[str, Any]], _Many]
    top_n: Count = 0  # 0 is all.
    return_documents: bool = True
    max_tokens_per_doc: PositiveCount | None = None

    def read_request(self) -> Request:
        """Convert the query and the documents' texts to the internal rerank request."""
        texts = [
            document if isinstance(document, str) else document.get("text") for document in self.documents
        ]
        wrong = next((at for at, text in enumerate(texts) if not isinstance(text, str)), None)
        if wrong is not None:
            raise InvalidRequest(
                f"documents[{wrong}] must be a text, or have one under `text`.", param="documents"
            )
        return Request(
            task="rerank",
            prompts=tuple(map(str, texts)),
            queries=(self.query,),
            param="documents",
            instruction=self.instruction,
            keep_first_tokens=self.truncate_prompt_tokens,
            document_tokens=self.max_tokens_per_doc,
        )


class ScoreBody(_Scoring):
    text_1: str | Annotated[list[str], _Many]
    text_2: str | Annotated[list[str], _Many]


async def _score(call: Call, model: str, request: Request) -> tuple[list[float], Prepared]:
    """Run a rerank request, and return each document's score and the prepared request."""
    output = await call.start(model, request)
    note_truncated(call.headers, output.prepared)
    return [
        float(np.frombuffer(whole.embedding, "<f4")[0]) for whole in await output.whole()
    ], output.prepared


def _counts(prepared: Prepared) -> Json:
    """Return the response's `usage` and `truncated_documents` fields."""
    usage = dict.fromkeys(("prompt_tokens", "total_tokens"), prepared.prompt_tokens)
    return {"usage": usage, "truncated_documents": prepared.truncated}


@router.post("/v1/rerank")
async def rerank(body: RerankBody, call: CurrentCall) -> Response:
    """Rank documents for a query. Scores are the model's own, which may be logits."""
    return await _rank(body, call, as_probabilities=False)


@router.post("/v2/rerank")
async def rerank_v2(body: RerankBody, call: CurrentCall) -> Response:
    """Rank documents for a query, with scores between 0 and 1."""
    return await _rank(body, call, as_probabilities=True)


async def _rank(body: RerankBody, call: Call, *, as_probabilities: bool) -> Response:
    """Answer with the `top_n` documents, best first. `as_probabilities` turns logits into 0 to 1."""
    scores, prepared = await _score(call, body.model, request := body.read_request())
    order = sorted(range(len(scores)), key=lambda index: -scores[index])[: body.top_n or None]
    if as_probabilities and prepared.gives_logits:
        scores = [(1 + math.tanh(logit / 2)) / 2 for logit in scores]  # The sigmoid, with no overflow.

    def describe(index: int) -> Json:
        """Return one document's result: its index, its score and, if asked for, its text."""
        document = {"document": {"text": request.prompts[index]}} if body.return_documents else {}
        return {"index": index, "relevance_score": scores[index]} | document

    answer = {
        "id": f"rerank-{secrets.token_hex(12)}",
        "model": call.served,
        "results": LazyArray(describe, order),
    }
    return json_response(answer | _counts(prepared))


@router.post("/v1/score")
async def score(body: ScoreBody, call: CurrentCall) -> Response:
    """Score one text against many, or pairs of texts, as vLLM's route does."""
    queries, documents = (
        (each,) if isinstance(each, str) else tuple(each) for each in (body.text_1, body.text_2)
    )
    if len(queries) not in (1, len(documents)):
        raise InvalidRequest("text_1 must be one text, or one for each of text_2.", param="text_1")
    request = Request(
        task="rerank",
        prompts=documents,
        queries=queries,
        param="text_2",
        instruction=body.instruction,
        keep_first_tokens=body.truncate_prompt_tokens,
    )
    scores, prepared = await _score(call, body.model, request)
    data = [{"index": index, "object": "score", "score": each} for index, each in enumerate(scores)]
    head = {"id": f"score-{secrets.token_hex(12)}", "object": "list", "created": int(time.time())}
    return json_response(head | {"model": call.served, "data": data} | _counts(prepared))

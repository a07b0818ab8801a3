"""Cohere's and Jina's rerank, and vLLM's score."""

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
from aviary.api.wire.encoding import json_response
from aviary.config.base import PositiveCount
from aviary.config.schema import Truncation
from aviary.engine.request import Request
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
    top_n: PositiveCount | None = None
    return_documents: bool = True
    max_tokens_per_doc: PositiveCount | None = None

    def read_request(self) -> Request:
        texts = [each if isinstance(each, str) else each.get("text") for each in self.documents]
        if (
            wrong := next((at for at, text in enumerate(texts) if not isinstance(text, str)), None)
        ) is not None:
            raise InvalidRequest(
                f"documents[{wrong}] must be a text, or have one under `text`.", param="documents"
            )
        return Request(
            task="rerank",
            prompts=tuple(map(str, texts)),
            queries=(self.query,) * len(texts),
            param="documents",
            instruction=self.instruction,
            keep_first_tokens=self.truncate_prompt_tokens,
            document_tokens=self.max_tokens_per_doc,
        )


class ScoreBody(_Scoring):
    text_1: str | Annotated[list[str], _Many]
    text_2: str | Annotated[list[str], _Many]


async def _score(call: Call, model: str, request: Request) -> tuple[list[float], dict[str, int]]:
    output = await call.start(model, request)
    scores = [float(np.frombuffer(whole.embedding, "<f4")[0]) for whole in await output.whole()]
    return scores, dict.fromkeys(("prompt_tokens", "total_tokens"), output.prepared.prompt_tokens)


@router.post("/v1/rerank")
@router.post("/v2/rerank")
async def rerank(body: RerankBody, call: CurrentCall) -> Response:
    scores, usage = await _score(call, body.model, request := body.read_request())
    results = [
        {"index": index, "relevance_score": scores[index]}
        | ({"document": {"text": request.prompts[index]}} if body.return_documents else {})
        for index in sorted(range(len(scores)), key=lambda index: -scores[index])[: body.top_n]
    ]
    return json_response(
        {"id": f"rerank-{secrets.token_hex(12)}", "model": call.served, "results": results, "usage": usage}
    )


@router.post("/v1/score")
async def score(body: ScoreBody, call: CurrentCall) -> Response:
    queries, documents = (
        (each,) if isinstance(each, str) else tuple(each) for each in (body.text_1, body.text_2)
    )
    if len(queries) not in (1, len(documents)):
        raise InvalidRequest("text_1 must be one text, or one for each of text_2.", param="text_1")
    request = Request(
        task="rerank",
        prompts=documents,
        queries=queries * (len(documents) // len(queries)),
        param="text_2",
        instruction=body.instruction,
        keep_first_tokens=body.truncate_prompt_tokens,
    )
    scores, usage = await _score(call, body.model, request)
    data = [{"index": index, "object": "score", "score": each} for index, each in enumerate(scores)]
    head = {"id": f"score-{secrets.token_hex(12)}", "object": "list", "created": int(time.time())}
    return json_response(head | {"model": call.served, "data": data, "usage": usage})

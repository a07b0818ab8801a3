"""POST /v1/embeddings."""

import base64
from typing import Annotated, Literal

import numpy as np
from fastapi import Response
from pydantic import Field

from aviary.api.bodies import Body
from aviary.api.openai.fields import Prompts
from aviary.api.routing import CurrentCall, new_router
from aviary.api.truncation import note_truncated
from aviary.api.wire.encoding import Json, LazyArray, json_response
from aviary.config.base import PositiveCount
from aviary.config.schema import Truncation
from aviary.engine.request import Request

router = new_router()


class EmbeddingBody(Body):
    model: str
    input: Prompts
    encoding_format: Literal["float", "base64"] = "float"
    dimensions: PositiveCount | None = None
    input_type: Annotated[str, Field(min_length=1, max_length=100)] | None = None
    truncate_prompt_tokens: Truncation | None = None

    def read_request(self) -> Request:
        """Convert the body to the internal embedding request."""
        return Request(
            task="embed",
            prompts=self.input,
            param="input",
            input_type=self.input_type,
            dimensions=self.dimensions,
            keep_first_tokens=self.truncate_prompt_tokens,
        )


@router.post("/v1/embeddings")
async def create_embeddings(body: EmbeddingBody, call: CurrentCall) -> Response:
    output = await call.start(body.model, body.read_request())
    vectors = [np.frombuffer(whole.embedding, "<f4") for whole in await output.whole()]
    note_truncated(call.headers, output.prepared)

    def describe(index: int) -> Json:
        """Return one input's embedding object, as floats or base64."""
        vector = vectors[index]
        is_packed = body.encoding_format == "base64"
        encoded = base64.b64encode(vector.tobytes()).decode() if is_packed else vector.tolist()
        return {"object": "embedding", "index": index, "embedding": encoded}

    data = LazyArray(describe, range(len(vectors)))
    usage = {"prompt_tokens": output.prepared.prompt_tokens, "total_tokens": output.prepared.prompt_tokens}
    return json_response({"object": "list", "model": call.served, "data": data, "usage": usage})

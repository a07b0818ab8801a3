"""POST /v1/embeddings."""

import base64
from typing import Annotated, Literal

import numpy as np
from fastapi import Response
from pydantic import Field

from aviary.api.bodies import Body
from aviary.api.openai.fields import Prompts
from aviary.api.openai.wire import json_response
from aviary.api.routing import CurrentCall, new_router
from aviary.config.base import PositiveCount
from aviary.config.schema import Truncation
from aviary.engine.request import Request
from aviary.errors import UnsupportedParameter

router = new_router()


class EmbeddingBody(Body):
    model: str
    input: Prompts
    encoding_format: Literal["float", "base64"] = "float"
    dimensions: PositiveCount | None = None
    input_type: Annotated[str, Field(min_length=1, max_length=100)] | None = None
    truncate_prompt_tokens: Truncation | None = None

    def read_request(self) -> Request:
        return Request(
            task="embed",
            prompts=self.input,
            param="input",
            input_type=self.input_type,
            keep_first_tokens=self.truncate_prompt_tokens,
        )


@router.post("/v1/embeddings")
async def create_embeddings(body: EmbeddingBody, call: CurrentCall) -> Response:
    output = await call.start(body.model, body.read_request())
    data = []
    for index, whole in enumerate(await output.whole()):
        vector = np.frombuffer(whole.embedding, "<f4")
        if body.dimensions not in (None, len(vector)):
            raise UnsupportedParameter(
                f"dimensions must be {len(vector)}: shortening suits only models trained for it.",
                param="dimensions",
            )
        encoded = (
            base64.b64encode(whole.embedding).decode()
            if body.encoding_format == "base64"
            else vector.tolist()
        )
        data.append({"object": "embedding", "index": index, "embedding": encoded})
    usage = {"prompt_tokens": output.prepared.prompt_tokens, "total_tokens": output.prepared.prompt_tokens}
    return json_response({"object": "list", "model": body.model, "data": data, "usage": usage})

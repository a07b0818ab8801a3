"""POST /v1/completions."""

from collections.abc import AsyncIterator, Mapping
from statistics import fmean
from typing import ClassVar

from fastapi import Response

from aviary.api.call import RunOutput
from aviary.api.openai.envelope import Envelope
from aviary.api.openai.fields import (
    LEGACY_MAX_TOKENS,
    MAX_JOBS,
    Choices,
    CompletionBody,
    Prompts,
    Refusal,
    TopLogprobs,
)
from aviary.api.openai.logprobs import LegacyLogprobs
from aviary.api.openai.wire import Json
from aviary.api.routing import CurrentCall, new_router
from aviary.engine.request import Delta
from aviary.errors import InvalidRequest

router = new_router()


class LegacyBody(CompletionBody):
    REFUSED: ClassVar[Mapping[str, Refusal]] = {
        "suffix": Refusal("write the model's own fill-in-the-middle tokens into the prompt", ("",)),
    }

    prompt: Prompts
    best_of: Choices | None = None
    echo: bool = False
    logprobs: TopLogprobs | None = None


@router.post("/v1/completions")
async def create_completion(body: LegacyBody, call: CurrentCall) -> Response:
    candidates = body.best_of or body.n
    ranked = candidates > body.n
    if candidates < body.n:
        raise InvalidRequest("best_of must be at least n.", param="best_of")
    if ranked and body.beam_width > 1:
        raise InvalidRequest("best_of cannot be combined with beam_width.", param="best_of")
    if ranked and body.stream:
        raise InvalidRequest(
            "best_of cannot be streamed: the best is known only at the end.", param="best_of"
        )
    if len(body.prompt) * candidates > MAX_JOBS:
        raise InvalidRequest(
            f"The prompts, times the choices, pass {MAX_JOBS}. Split the request.", param="prompt"
        )
    request = body.to_request(
        body.response_format.constraint(),
        prompts=body.prompt,
        choices=candidates,
        fallback_max_tokens=LEGACY_MAX_TOKENS,
        logprobs=(body.logprobs or 0) if ranked else body.logprobs,
        echo=body.echo,
    )
    output = await call.start(body.model, request)
    envelope = Envelope("cmpl", body, output)
    echoes = output.prepared.echoes or [""] * len(body.prompt)
    wants_logprobs = body.logprobs is not None
    choices = [
        _CompletionChoice(index, echoes[index // body.n], wants_logprobs)
        for index in range(len(echoes) * body.n)
    ]
    if body.stream:
        return envelope.stream("text_completion", _chunks(output, choices), call)
    wholes = await output.whole()
    if ranked:
        groups = (wholes[start : start + candidates] for start in range(0, len(wholes), candidates))
        wholes = [
            best for group in groups for best in sorted(group, key=_mean_logprob, reverse=True)[: body.n]
        ]
    return envelope.whole(
        "text_completion", [c.render(whole) for c, whole in zip(choices, wholes, strict=True)]
    )


def _mean_logprob(whole: Delta) -> float:
    return fmean([entry.logprob or 0.0 for entry in whole.logprobs] or [0.0])


class _CompletionChoice:
    def __init__(self, index: int, echo: str, logprobs: bool) -> None:
        self._index, self._echo = index, echo
        self._logprobs = LegacyLogprobs() if logprobs else None

    def render(self, delta: Delta) -> Json:
        echo, self._echo = self._echo, ""
        arrays = None
        if self._logprobs:
            arrays = self._logprobs.render(delta.prompt_logprobs)
            self._logprobs.offset = len(echo) or self._logprobs.offset
            self._logprobs.render(delta.logprobs, arrays)
        return {
            "index": self._index,
            "text": echo + delta.text,
            "logprobs": arrays,
            "finish_reason": delta.finish,
        }


async def _chunks(output: RunOutput, choices: list[_CompletionChoice]) -> AsyncIterator[Json]:
    async for index, delta in output:
        chunk = choices[index].render(delta)
        if chunk["text"] or chunk["logprobs"] or delta.finish:
            yield chunk

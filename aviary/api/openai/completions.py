"""POST /v1/completions."""

import asyncio
from collections.abc import AsyncIterator
from statistics import fmean

from fastapi import Response

from aviary.api.call import RunOutput
from aviary.api.chat_output import Usage
from aviary.api.openai.envelope import Envelope
from aviary.api.openai.fields import (
    LEGACY_MAX_TOKENS,
    MAX_JOBS,
    Choices,
    CompletionBody,
    Prompts,
    TopLogprobs,
)
from aviary.api.openai.logprobs import LegacyLogprobs, prompt_logprobs, refuse_streamed_prompt_logprobs
from aviary.api.routing import CurrentCall, new_router
from aviary.api.wire.encoding import Json, json_response
from aviary.engine.request import Delta
from aviary.errors import InvalidRequest

router = new_router()


class LegacyBody(CompletionBody):
    prompt: Prompts
    best_of: Choices | None = None
    echo: bool = False
    logprobs: TopLogprobs | None = None
    prompt_logprobs: TopLogprobs | None = None
    suffix: str = ""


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
    if body.suffix and body.echo:
        raise InvalidRequest("suffix cannot be combined with echo.", param="suffix")
    refuse_streamed_prompt_logprobs(body.prompt_logprobs, body.stream)
    request = body.to_request(
        body.response_format.constraint(),
        prompts=body.prompt,
        choices=candidates,
        fallback_max_tokens=LEGACY_MAX_TOKENS,
        logprobs=(body.logprobs or 0) if ranked else body.logprobs,
        prompt_logprobs=body.prompt_logprobs,
        echo=body.echo,
        suffix=body.suffix or None,
    )
    output = await call.start(body.model, request, is_stream=body.stream)
    envelope = Envelope("cmpl", body, call, lambda: Usage.of(output))
    echoes = output.prepared.echoes or [""] * len(body.prompt)
    wants_logprobs = body.logprobs is not None
    choices = [
        _CompletionChoice(index, echoes[index // body.n], wants_logprobs, body.echo)
        for index in range(len(echoes) * body.n)
    ]
    if body.stream:
        return envelope.stream("text_completion", _chunks(output, choices), output.progress)
    wholes = await output.whole()
    if ranked:
        groups = (wholes[start : start + candidates] for start in range(0, len(wholes), candidates))
        wholes = [
            best for group in groups for best in sorted(group, key=_mean_logprob, reverse=True)[: body.n]
        ]
    rendered = []
    for choice, whole in zip(choices, wholes, strict=True):
        rendered.append(choice.render(whole))
        if wants_logprobs:
            await asyncio.sleep(0)
    for index, whole in enumerate(wholes) if body.prompt_logprobs is not None else ():
        prompt = output.prepared.jobs[index // body.n * candidates].prompt
        rendered[index]["prompt_logprobs"] = prompt_logprobs(zip(prompt, whole.prompt_logprobs, strict=False))
    return json_response(envelope.whole("text_completion", rendered))


def _mean_logprob(whole: Delta) -> float:
    """Return a finished sequence's mean token logprob, by which `best_of` ranks it."""
    return fmean([entry.logprob or 0.0 for entry in whole.logprobs] or [0.0])


class _CompletionChoice:
    """Formats one choice of /v1/completions, as stream chunks or whole."""

    def __init__(self, index: int, echo: str, logprobs: bool, shows_prompt: bool) -> None:
        """Start choice `index`, whose text begins with `echo`. `shows_prompt` adds the prompt's logprobs."""
        self._index, self._echo, self._shows_prompt = index, echo, shows_prompt
        self._logprobs = LegacyLogprobs() if logprobs else None

    def render(self, delta: Delta) -> Json:
        """Return a delta as a choice object. The first one begins with the echoed prompt."""
        echo, self._echo = self._echo, ""
        arrays = None
        if self._logprobs:
            arrays = self._logprobs.render(delta.prompt_logprobs if self._shows_prompt else ())
            self._logprobs.offset = len(echo) or self._logprobs.offset
            self._logprobs.render(delta.logprobs, arrays)
        return {
            "index": self._index,
            "text": echo + delta.text,
            "logprobs": arrays,
            "finish_reason": delta.finish,
        }


async def _chunks(output: RunOutput, choices: list[_CompletionChoice]) -> AsyncIterator[Json]:
    """Yield a choice object for each delta that has text, logprobs or a finish reason."""
    async for index, delta in output:
        chunk = choices[index].render(delta)
        if chunk["text"] or chunk["logprobs"] or delta.finish:
            yield chunk

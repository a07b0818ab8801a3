"""Runs a TGI request, and answers whole or as a stream."""

import time
from collections.abc import AsyncIterator

from fastapi import Response

from aviary.api.call import Call, RunOutput
from aviary.api.single_model import refuse_remote, with_adapter
from aviary.api.tgi.answer import TgiSequence
from aviary.api.tgi.body import GenerateBody
from aviary.api.tgi.errors import error_body
from aviary.api.wire.encoding import Json
from aviary.api.wire.events import EventStream, Framing
from aviary.errors import ContextTooLong
from aviary.service.backend import ModelCard


async def whole(call: Call, card: ModelCard, body: GenerateBody, *, full_text: bool) -> Json:
    """Run a request, set TGI's timing and token headers, and return the body for its best sequence.

    `full_text` is the default for `return_full_text`.
    """
    began = time.monotonic()
    output, sequences = await _start(call, card, body, full_text=full_text, streaming=False)
    async for index, delta in output:
        sequences[index].push(delta)
    best, *others = sorted(sequences, key=lambda sequence: -sequence.mean_logprob)
    seconds = time.monotonic() - began
    call.headers |= {
        "x-prompt-tokens": str(len(output.prepared.jobs[0].prompt)),
        "x-generated-tokens": str(best.generated_tokens),
        "x-compute-characters": str(len(body.inputs)),
        "x-compute-time": f"{seconds:.6f}",
        "x-total-time": str(round(seconds * 1000)),
    }
    answer: Json = {"generated_text": best.text()}
    if body.parameters.wants_details:
        rest = [{"generated_text": other.text()} | other.details() for other in others]
        answer["details"] = best.details() | ({"best_of_sequences": rest} if rest else {})
    return answer


async def stream(call: Call, card: ModelCard, body: GenerateBody, *, full_text: bool) -> Response:
    """Run a request and stream TGI's events. `full_text` is the default for `return_full_text`."""
    output, [sequence] = await _start(call, card, body, full_text=full_text, streaming=True)

    async def events() -> AsyncIterator[Json]:
        """Yield TGI's event for each generated token."""
        async for _, delta in output:
            for event in sequence.events(delta, details=body.parameters.details):
                yield event

    return EventStream(events(), Framing(error_body), call.service.keep_alive_s)


async def _start(
    call: Call, card: ModelCard, body: GenerateBody, *, full_text: bool, streaming: bool
) -> tuple[RunOutput, list[TgiSequence]]:
    """Start a TGI request on its model or adapter, and return its output and each sequence's collector.

    Raise ContextTooLong if `max_new_tokens` does not fit. `full_text` is the default for `return_full_text`.
    """
    given = body.parameters
    refuse_remote(card)
    card = with_adapter(call, card, given.adapter_id, "parameters.adapter_id")
    output = await call.start(card.id, body.to_request(card, streaming=streaming))
    first = output.prepared.jobs[0]
    if (tokens_left := first.sampling.max_tokens) < (given.max_new_tokens or 0):
        raise ContextTooLong(
            f"inputs has {len(first.prompt)} tokens, which leaves room for {tokens_left} more. "
            "Lower max_new_tokens to that, or shorten inputs."
        )
    repeats_prompt = full_text if given.return_full_text is None else given.return_full_text
    return output, [TgiSequence(job, body.inputs if repeats_prompt else "") for job in output.prepared.jobs]

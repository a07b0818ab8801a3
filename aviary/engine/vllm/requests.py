"""Translates a job, at any point of its answer, into the body of a call to vLLM's token interface."""

import base64
import struct
from collections import Counter
from collections.abc import Collection, Sequence
from hashlib import blake2b
from typing import Any

import numpy as np

from aviary.engine.outputs.completion import GREEDY_BELOW
from aviary.engine.request import Job
from aviary.engine.vllm.command import BASE_MODEL
from aviary.engine.vllm.support import MAX_BIASES


def adapter_name(adapter: str) -> str:
    """Return the name under which vLLM serves an adapter, or with "" the model itself."""
    return f"adapter:{adapter}" if adapter else BASE_MODEL


def generation_body(
    job: Job, generated: Sequence[int], stop_tokens: Collection[int], grammar: str | None, *, speculates: bool
) -> dict[str, Any]:
    """Return the body of a vLLM request that continues a job, with `generated` appended to its prompt.

    `speculates` says that vLLM uses speculative decoding, which rules out logit biases.
    """
    sampling = job.sampling
    is_greedy = sampling.temperature < GREEDY_BELOW or sampling.top_p == 0
    settings = {
        "max_tokens": sampling.max_tokens - len(generated),
        "min_tokens": max(sampling.min_tokens - len(generated), 0),
        "temperature": 0 if is_greedy else sampling.temperature,
        "top_k": min(sampling.top_k, 2**31 - 1),
        "top_p": sampling.top_p or 1,
        "min_p": sampling.min_p,
        "frequency_penalty": sampling.frequency_penalty,
        "presence_penalty": sampling.presence_penalty,
        "repetition_penalty": sampling.repetition_penalty,
        "logit_bias": None if speculates else _biases(job, generated),
        "seed": _seed(job, len(generated)) if job.is_repeatable and not is_greedy else None,
        "ignore_eos": True,  # Aviary knows all the model's end tokens, and lists them.
        "stop_token_ids": sorted(stop_tokens),
        # vLLM's list begins with the drawn token, and counts it.
        "logprobs": None if sampling.logprobs is None else sampling.logprobs + 1,
        "structured_outputs": grammar and {"grammar": grammar},
    }
    return _body(job, generated, settings)


def scoring_body(job: Job) -> dict[str, Any]:
    """Return the request body for the prompt's log-probabilities, which vLLM does not stream."""
    return _body(
        job, (), {"max_tokens": 1, "temperature": 0, "prompt_logprobs": job.sampling.prompt_logprobs}
    )


def with_end_tokens(grammar: str, end_tokens: Collection[int]) -> str:
    """Return a Lark grammar extended by an optional end token. One in JSON form is returned as it is.

    By itself vLLM allows only the tokenizer's end token, which may not be the one that ends a turn.
    """
    if not end_tokens or grammar.startswith("{"):  # llguidance's JSON form does not nest.
        return grammar
    return f"start: answer <[{','.join(map(str, sorted(end_tokens)))}]>?\nanswer: %lark {{\n{grammar}\n}}"


def starting_with(mask: bytes, vocabulary_size: int) -> str:
    """Return a grammar whose first token is one of a mask's, and whose others are free."""
    bits = np.unpackbits(np.frombuffer(mask, np.uint8), count=vocabulary_size, bitorder="little")
    runs = np.flatnonzero(np.diff(bits, prepend=0, append=0)).reshape(-1, 2)
    return f"start: <[{','.join(f'{first}-{stop - 1}' for first, stop in runs.tolist())}]> <[*]>*"


def _body(job: Job, generated: Sequence[int], settings: dict[str, Any]) -> dict[str, Any]:
    """Return a request body with a job's tokens, adapter, cache salt and images, and these settings."""
    scope = blake2b(job.cache_scope.encode(errors="surrogatepass"), digest_size=16).hexdigest()
    given = {name: value for name, value in settings.items() if value is not None}
    body = {
        "model": adapter_name(job.adapter),
        "token_ids": [*(job.unexpanded_prompt or job.prompt), *generated],
        "sampling_params": given | {"detokenize": False},
        "cache_salt": scope,
        "priority": int(job.background),  # The rest of the order is decided before a job is sent.
    }
    if job.images:
        body["content_parts"] = [
            {
                "type": "image_url",
                "url": f"data:image/png;base64,{base64.b64encode(image.content).decode()}",
                "uuid": scope + image.digest.hex(),  # API keys do not share vLLM's image cache either.
            }
            for image in job.images
        ]
    return body


def _biases(job: Job, generated: Sequence[int]) -> dict[int, float] | None:
    """Return the job's logit bias plus the frequency penalty for earlier calls' tokens, or None if empty.

    vLLM's own penalty counts only the tokens of the current call.
    """
    biases, penalty = dict(job.sampling.logit_bias), job.sampling.frequency_penalty
    for token, count in Counter(generated).most_common(MAX_BIASES - len(biases)) if penalty else ():
        biases[token] = biases.get(token, 0) - count * penalty
    return biases or None


def _seed(job: Job, position: int) -> int:
    """Derive a call's seed from the job's, so that each choice and each resumed call has its own."""
    parts = struct.pack("<3Q", job.sampling.seed % 2**64, job.choice, position)
    return int.from_bytes(blake2b(parts, digest_size=8).digest()) >> 1

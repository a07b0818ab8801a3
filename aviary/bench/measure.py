"""Sends a workload to /v1/completions or /v1/chat/completions, and times the chunks."""

import asyncio
import json
import time
from collections.abc import AsyncIterator, Sequence
from contextlib import asynccontextmanager
from itertools import chain, pairwise
from typing import Any, NamedTuple

import aiohttp

from aviary.bench.workloads import Prompt, Replay, Workload
from aviary.errors import Unavailable

_SILENCE_S = 600


class _Timed(NamedTuple):
    """One request's time to first chunk, the gaps between its chunks, and its token counts."""

    first_s: float
    gaps_s: list[float]
    prompt_tokens: int
    output_tokens: int
    cached_tokens: int  # 0 from a server that does not say.


@asynccontextmanager
async def connect(url: str, key: str | None) -> AsyncIterator["Target"]:
    """Yield a client for the server at `url`, and turn its failures into Unavailable."""
    base = url.rstrip("/").removesuffix("/v1") + "/v1"
    async with aiohttp.ClientSession(
        connector=aiohttp.TCPConnector(limit=0, force_close=True),  # Some servers hang up after a stream.
        timeout=aiohttp.ClientTimeout(sock_connect=10, sock_read=_SILENCE_S),
        headers={"authorization": f"Bearer {key}"} if key else None,
    ) as http:
        try:
            yield Target(http, base if "://" in base else f"http://{base}")
        except (aiohttp.ClientError, TimeoutError) as error:
            raise Unavailable(f"No server answers at {url} ({type(error).__name__}). Check --url.") from None
        except (ValueError, LookupError, TypeError, AttributeError):
            raise Unavailable(f"{url} does not answer in OpenAI's format. Check --url.") from None


class Target:
    """The server under load. `base` is its URL, ending in /v1."""

    def __init__(self, http: aiohttp.ClientSession, base: str) -> None:
        self._http, self._base = http, base

    async def only_model(self) -> str:
        """Return the id of the server's one model, or raise Unavailable if it has none or several."""
        async with self._http.get(f"{self._base}/models") as response:
            await _raise_for_status(response)
            models = [str(model["id"]) for model in json.loads(await response.read())["data"]]
        if len(models) != 1:
            raise Unavailable(f"Choose a model with --model. The server has: {', '.join(models) or 'none'}.")
        return models[0]

    async def measure(self, model: str, workload: Workload | Replay, seed: int | None) -> dict[str, Any]:
        """Send a warm-up request, run a workload, and return its counts, throughput and latency percentiles.

        Failed requests are counted. Raise Unavailable if all of them fail.
        """
        await self._complete(model, Prompt("Hello", 4))  # It may have to wake.
        unsent, answers, failures = workload.sessions(seed), [], []

        async def client() -> None:
            """Take conversations from the shared queue, and send and time their prompts one at a time."""
            for prompt in chain.from_iterable(unsent):
                if prompt.pause_s:
                    await asyncio.sleep(prompt.pause_s)
                try:
                    answers.append(await self._complete(model, prompt))
                except (Unavailable, aiohttp.ClientError) as error:
                    failures.append(str(error))

        start = time.perf_counter()
        await asyncio.gather(*(client() for _ in range(workload.clients)))
        seconds = time.perf_counter() - start
        if not answers:
            raise Unavailable(f"Every request failed. {failures[0]}")
        return {
            "clients": workload.clients,
            "requests": len(answers) + len(failures),
            "failed": len(failures),
            "first_failure": failures[0] if failures else None,
            "seconds": round(seconds, 2),
            "output_tokens_per_s": round(sum(answer.output_tokens for answer in answers) / seconds, 1),
            "prompt_tokens_per_s": round(sum(answer.prompt_tokens for answer in answers) / seconds, 1),
            "prompt_tokens": sum(answer.prompt_tokens for answer in answers),
            "cached_tokens": sum(answer.cached_tokens for answer in answers),
            "first_token_ms": _percentiles([answer.first_s for answer in answers]),
            "between_chunks_ms": _percentiles([gap for answer in answers for gap in answer.gaps_s]),
        }

    async def _complete(self, model: str, prompt: Prompt) -> _Timed:
        """Stream one request to its end, and return its timings and token counts."""
        route, field = (
            ("completions", "prompt") if isinstance(prompt.text, str) else ("chat/completions", "messages")
        )
        body = {
            "model": model,
            field: prompt.text,
            "max_tokens": prompt.output_tokens,
            "ignore_eos": True,
            "temperature": 0.7,
            "top_p": 0.95,
            "stream": True,
            "stream_options": {"include_usage": True},
        }
        sent, arrivals, usage = time.perf_counter(), [], None
        async with self._http.post(f"{self._base}/{route}", json=body) as response:
            await _raise_for_status(response)
            async for line in response.content:
                if not line.startswith(b"data:") or line[5:].strip() == b"[DONE]":
                    continue
                event = json.loads(line[5:])
                if event.get("error"):
                    raise Unavailable(f"The stream ended with an error: {json.dumps(event['error'])[:300]}")
                arrivals += [time.perf_counter()] if event.get("choices") else []
                usage = event.get("usage") or usage
        if not (usage and arrivals):
            raise Unavailable("The stream had no tokens or no usage. The server must support stream_options.")
        gaps = [later - earlier for earlier, later in pairwise(arrivals)]
        cached = (usage.get("prompt_tokens_details") or {}).get("cached_tokens") or 0
        return _Timed(arrivals[0] - sent, gaps, usage["prompt_tokens"], usage["completion_tokens"], cached)


async def _raise_for_status(response: aiohttp.ClientResponse) -> None:
    """Raise Unavailable, with the start of the body, unless the status is 200."""
    if response.status != 200:
        body = (await response.content.read(300)).decode(errors="replace")
        raise Unavailable(f"The server answered {response.status}: {body}")


def _percentiles(seconds: Sequence[float]) -> dict[str, float | None]:
    """Return the p50, p90 and p99 of durations in milliseconds, or Nones if there are none."""
    ordered = sorted(seconds)
    return {
        f"p{share}": round(1e3 * ordered[round(share / 100 * (len(ordered) - 1))], 1) if ordered else None
        for share in (50, 90, 99)
    }

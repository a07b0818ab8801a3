"""Calls vLLM's HTTP interface over its Unix socket."""

import base64
from collections import defaultdict
from collections.abc import AsyncGenerator, AsyncIterator, Sequence
from contextlib import asynccontextmanager
from pathlib import Path
from typing import Any, NamedTuple

import aiohttp
import msgspec
from prometheus_client.parser import text_string_to_metric_families

from aviary.engine.request import Tokens
from aviary.engine.vllm.command import BASE_MODEL
from aviary.errors import AviaryError, InvalidRequest

_GENERATE = "/inference/v1/generate"
_METRICS = (
    "vllm:cache_config_info",
    "vllm:kv_cache_usage_perc",
    "vllm:num_preemptions_total",
    "vllm:spec_decode_num_draft_tokens_total",
    "vllm:spec_decode_num_accepted_tokens_total",
)


class VllmLost(Exception):
    """vLLM has died or is ending. The request is not to blame, and goes on elsewhere."""


class TokenLogprob(msgspec.Struct):
    logprob: float
    token_id: int = -1
    token: str = ""  # Before 0.32, vLLM has "token_id:N" here instead.
    top_logprobs: list["TokenLogprob"] = []

    def __post_init__(self) -> None:
        """Take the token id from `token`, for a vLLM that gives no `token_id`."""
        if self.token_id < 0:
            self.token_id = int(self.token.removeprefix("token_id:"))


class _Logprobs(msgspec.Struct):
    content: list[TokenLogprob]


class Choice(msgspec.Struct):
    token_ids: list[int] | None = None
    logprobs: _Logprobs | None = None
    finish_reason: str | None = None


class _PromptDetails(msgspec.Struct):
    cached_tokens: int | None = None


class _Usage(msgspec.Struct):
    prompt_tokens_details: _PromptDetails | None = None


class _Failure(msgspec.Struct):
    message: str
    code: int = 500


class Chunk(msgspec.Struct):
    """One event of a stream. The last has the usage, and no choice."""

    request_id: str = ""
    choices: list[Choice] = []
    usage: _Usage | None = None
    error: _Failure | None = None

    @property
    def cached_tokens(self) -> int:
        """The prompt tokens that vLLM found in its prefix cache, or 0 if this event does not say."""
        details = self.usage and self.usage.prompt_tokens_details
        return (details and details.cached_tokens) or 0


class Gauges(NamedTuple):
    """What Aviary reads from vLLM's metrics."""

    kv_tokens: int = 0
    kv_share_in_use: float = 0
    preemptions: int = 0
    draft_tokens: int = 0
    accepted_tokens: int = 0


_read_chunk = msgspec.json.Decoder(Chunk).decode


class VllmClient:
    """An HTTP client of one vLLM server, for use on one event loop.

    A method raises VllmLost if the server has gone, and otherwise an error for its own request.
    """

    def __init__(self, socket: Path) -> None:
        self._session = aiohttp.ClientSession(
            "http://vllm",
            connector=aiohttp.UnixConnector(str(socket), limit=0),
            timeout=aiohttp.ClientTimeout(),  # The watchdog tells slow from hung.
            headers={"content-type": "application/json"},
        )

    async def close(self) -> None:
        await self._session.close()

    async def is_healthy(self) -> bool:
        try:
            async with self._session.get("/health") as response:
                return response.ok
        except aiohttp.ClientError:
            return False

    async def context(self) -> int:
        """Return vLLM's max_model_len."""
        return int((await self._call("/v1/models"))["data"][0]["max_model_len"])

    async def gauges(self) -> Gauges:
        """Read the KV cache's size and use, and the counters, from vLLM's /metrics."""
        async with self._open("/metrics") as response:
            lines = [line for line in (await response.text()).splitlines() if line.startswith(_METRICS)]
        values, settings = defaultdict[str, float](float), dict[str, str]()
        for family in text_string_to_metric_families("\n".join(lines)):
            for sample in family.samples:
                values[sample.name] += sample.value
                settings |= sample.labels
        size = settings.get("kv_cache_size_tokens", "")
        counts = (int(values[name]) for name in _METRICS[2:])
        return Gauges(int(size) if size.isdecimal() else 0, values[_METRICS[1]], *counts)

    async def generate(self, body: dict[str, Any]) -> AsyncGenerator[Chunk, None]:
        """Yield the events of a streamed generation. Closing the generator ends it in vLLM too."""
        body = body | {"stream": True, "stream_options": {"include_usage": True}}
        async with self._open(_GENERATE, body) as response:
            unread = b""
            async for received in response.content.iter_any():
                *events, unread = (unread + received).split(b"\n\n")
                for event in events:
                    if event.startswith(b"data: {"):
                        if (chunk := _read_chunk(event[6:])).error:
                            raise await self._classify_failure(chunk.error)
                        yield chunk

    async def abort(self, request_id: str) -> bool:
        """End a generation but not its stream, which then tells its usage. Return False if vLLM refuses."""
        try:
            await self._call("/inference/v1/abort_requests", {"request_ids": [request_id]})
        except AviaryError:
            return False
        return True

    async def score_prompt(self, body: dict[str, Any]) -> list[dict[int, float]]:
        """Return the log-probabilities, by token, of each position of a prompt but the first."""
        positions = (await self._call(_GENERATE, body))["prompt_logprobs"][1:]
        return [{int(token): entry["logprob"] for token, entry in position.items()} for position in positions]

    async def embed(self, prompts: Sequence[Tokens], priority: int) -> list[bytes]:
        """Return each prompt's vector, as little-endian float32."""
        body = {"model": BASE_MODEL, "input": prompts, "priority": priority, "add_special_tokens": False}
        answer = await self._call(
            "/v1/embeddings", body | {"encoding_format": "base64", "endianness": "little"}
        )
        return [base64.b64decode(entry["embedding"]) for entry in answer["data"]]

    async def load_adapter(self, name: str, folder: Path) -> None:
        await self._call("/v1/load_lora_adapter", {"lora_name": name, "lora_path": str(folder)})

    async def unload_adapter(self, name: str) -> None:
        await self._call("/v1/unload_lora_adapter", {"lora_name": name})

    async def _call(self, path: str, body: object = None) -> Any:
        """Make a request, and return its decoded JSON, or None if the response is not JSON."""
        async with self._open(path, body) as response:
            content = await response.read()
        return msgspec.json.decode(content) if response.content_type == "application/json" else None

    @asynccontextmanager
    async def _open(self, path: str, body: object = None) -> AsyncIterator[aiohttp.ClientResponse]:
        """GET a path, or POST a JSON `body` to it, and yield the response. Raise for any failure."""
        method, data = ("GET", None) if body is None else ("POST", msgspec.json.encode(body))
        try:
            async with self._session.request(method, path, data=data) as response:
                if not response.ok:
                    raise await self._classify_failure(_read_failure(await response.read(), response.status))
                yield response
        except aiohttp.ClientError as error:
            raise VllmLost from error

    async def _classify_failure(self, failure: _Failure) -> Exception:
        """Return the exception for a failure: the request's fault, vLLM's fault, or vLLM's death."""
        if failure.code in (400, 422):
            return InvalidRequest(f"vLLM refused the request: {failure.message}")
        return AviaryError(f"vLLM failed: {failure.message}") if await self.is_healthy() else VllmLost()


def _read_failure(content: bytes, status: int) -> _Failure:
    """Return the message and the status of an error response, whatever its body."""
    try:
        failure = _read_chunk(content).error
    except msgspec.DecodeError:
        failure = None
    return _Failure(failure.message if failure else f"status {status}", status)

"""Embeds texts on vLLM. Jobs that start together share a call, since a call costs more than a short text."""

import asyncio
import time
from collections.abc import Callable

import numpy as np

from aviary.engine.request import Delta, Job
from aviary.engine.vllm.client import VllmClient


class _Call:
    """One embedding call to vLLM, which jobs can join until the event loop's next turn sends it."""

    def __init__(self, client: VllmClient) -> None:
        """Start an empty batch of embedding jobs, which is sent to vLLM on the event loop's next turn."""
        self.jobs: list[Job] = []
        self.is_sent, self.waiters = False, 0
        self.vectors = asyncio.create_task(self._send(client))

    async def _send(self, client: VllmClient) -> list[bytes]:
        """Send the batched jobs to vLLM in one request, and return their vectors. No more can join."""
        self.is_sent = True
        is_background = all(job.background for job in self.jobs)
        return await client.embed([job.prompt for job in self.jobs], int(is_background))


class VllmEmbedder:
    """Groups embedding jobs into calls of up to half a batch."""

    def __init__(self, batch_size: int, dimensions: int | None) -> None:
        """Set up to group embedding jobs into vLLM requests, each of up to half of `batch_size`.

        `dimensions` is the width that the checkpoint cuts all its vectors to, if any.
        """
        self._call_size = max(batch_size // 2, 1)  # One call is prepared while another is computed.
        self._dimensions = dimensions
        self._call: _Call | None = None

    async def embed(self, job: Job, client: VllmClient, emit: Callable[[Delta], None]) -> None:
        """Embed one job on vLLM, in a request shared with jobs that start with it, and `emit` its vector."""
        if not (call := self._call) or call.is_sent or len(call.jobs) == self._call_size:
            call = self._call = _Call(client)
        index, began = len(call.jobs), time.monotonic()
        call.jobs.append(job)
        call.waiters += 1
        try:
            content = (await asyncio.shield(call.vectors))[index]
        finally:
            call.waiters -= 1
            if not call.waiters:
                call.is_sent = True
                call.vectors.cancel()
        vector = np.frombuffer(content, "<f4")[: self._dimensions]
        if job.dimensions:
            vector = vector[: job.dimensions] / (np.linalg.norm(vector[: job.dimensions]) or 1)
        emit(Delta(embedding=vector.tobytes(), prefill_s=time.monotonic() - began, finish="stop"))

"""An engine for sentence-transformers models: inputs from any requests share a batch."""

import time
from collections.abc import Hashable
from pathlib import Path
from typing import Any

import torch
from torch.nn.utils.rnn import pad_sequence
from transformers import AutoModel

from aviary.config.schema import ModelConfig
from aviary.engine.core.queue import FairQueue
from aviary.engine.core.scheduler import BACKGROUND_PART
from aviary.engine.interface import Load
from aviary.engine.limits import embedding_limits
from aviary.engine.request import Delta, Job, Tokens
from aviary.modeling.checkpoint import Checkpoint
from aviary.modeling.pretrained.embedding_spec import read_embedding_spec
from aviary.modeling.pretrained.fallback_spec import needs_own_code
from aviary.modeling.pretrained.loading import explaining, load_pretrained

_HEADS = ("pooler.", "cls.", "lm_head.", "classifier.", "vocab_", "score.")  # They come after the states.


class PoolingEngine:
    kernels = "transformers"

    def __init__(self, config: ModelConfig, folder: Path, device: str) -> None:
        self._spec = read_embedding_spec(checkpoint := Checkpoint(folder))
        self.limits = embedding_limits(config, self._spec.max_tokens)
        init = config.engine_config.model_init_kwargs
        dtype = "float32" if init.dtype == "auto" else init.dtype
        own_code = needs_own_code(checkpoint, trust_remote_code=init.trust_remote_code)
        model = load_pretrained(AutoModel, folder, dtype, trust_remote_code=own_code, unused=_HEADS)
        self._model = model.to(device)
        self.weight_bytes = sum(parameter.nbytes for parameter in self._model.parameters())
        self._waiting: dict[Hashable, Job] = {}
        self._queue: FairQueue[Hashable] = FairQueue(self.limits.max_sequences)
        self._progress = 0
        for module in self._model.modules():
            module.register_forward_hook(self._count_progress)
        with explaining(f"{folder}: the model cannot embed a text"):  # Else each request would kill a worker.
            self._encode([(0, 0)])

    def _count_progress(self, *_: object) -> None:
        self._progress += 1

    def prepare(self, job: Job) -> Job:
        return job

    def add(self, key: Hashable, prepared: Job, index: int = 0) -> None:
        self._waiting[key] = prepared
        self._queue.add(key, prepared.tenant, prepared.priority, prepared.background, index)

    def abort(self, key: Hashable) -> None:
        if self._waiting.pop(key, None):
            self._queue.remove(key, had_turn=False)

    def load(self) -> Load:
        return Load(queued=len(self._waiting))

    def progress(self) -> int:
        return self._progress

    def step(self) -> list[tuple[Any, Delta]]:
        if not (keys := self._next_batch()):
            return []
        began = time.monotonic()
        jobs = [self._waiting.pop(key) for key in keys]
        for key in keys:
            self._queue.remove(key, had_turn=True)
        states = self._encode([job.prompt for job in jobs])
        vectors = [self._pool(rows[job.unpooled :]) for rows, job in zip(states, jobs, strict=True)]
        seconds = time.monotonic() - began
        return [
            (key, Delta(embedding=vector.numpy().astype("<f4").tobytes(), prefill_s=seconds, finish="stop"))
            for key, vector in zip(keys, vectors, strict=True)
        ]

    @torch.inference_mode()
    def _encode(self, prompts: list[Tokens]) -> list[torch.Tensor]:
        inputs = [torch.tensor(prompt, device=self._model.device) for prompt in prompts]
        padding = getattr(self._model.config, "pad_token_id", None) or 0
        tokens = pad_sequence(inputs, batch_first=True, padding_value=padding)
        mask = pad_sequence([torch.ones_like(row) for row in inputs], batch_first=True)
        states = self._model(input_ids=tokens, attention_mask=mask)[0].float().cpu()
        return [rows[: len(given)] for rows, given in zip(states, inputs, strict=True)]

    def _next_batch(self) -> list[Hashable]:
        """Take inputs until the padded batch would pass the token quota. Live ones wait for no others."""
        keys: list[Hashable] = []
        longest = 0
        for key in self._queue.next_batch():
            job = self._waiting[key]
            longest = max(longest, len(job.prompt))
            quota = self.limits.prefill_tokens // (BACKGROUND_PART if job.background else 1)
            if (job.background and self._queue.has_live_work) or (keys and longest * (len(keys) + 1) > quota):
                break
            keys.append(key)
        return keys

    def _pool(self, states: torch.Tensor) -> torch.Tensor:
        match self._spec.pooling:
            case "mean":
                vector = states.mean(0)
            case "max":
                vector = states.amax(0)
            case mode:
                vector = states[0 if mode == "cls" else -1]
        if self._spec.normalize:
            vector = torch.nn.functional.normalize(vector, dim=0)
        return vector[: self._spec.dimensions]

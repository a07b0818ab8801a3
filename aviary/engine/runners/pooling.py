"""An engine for models that embed or rerank: inputs from any requests share a batch."""

import time
from collections.abc import Hashable
from pathlib import Path
from typing import Any

import torch

from aviary.config.schema import ModelConfig
from aviary.engine.core.queue import FairQueue
from aviary.engine.core.scheduler import BACKGROUND_PART
from aviary.engine.footprint import runs_natively
from aviary.engine.interface import Load
from aviary.engine.limits import embedding_limits, resolve_dtype
from aviary.engine.request import Delta, Job
from aviary.engine.tasks import task_of
from aviary.engine.vocabulary import Vocabulary
from aviary.errors import SetupError
from aviary.kernels.interface import BatchLimits
from aviary.kernels.select import select_kernels
from aviary.modeling.checkpoint import Checkpoint
from aviary.modeling.encoders.bert import BertEncoder
from aviary.modeling.encoders.decoder import DecoderEncoder
from aviary.modeling.encoders.heads import Head, read_classifier, read_dense, read_yes_no_head
from aviary.modeling.encoders.packing import Encoder, Text
from aviary.modeling.encoders.table import native_encoder
from aviary.modeling.pretrained.embedding_spec import read_embedding_spec
from aviary.modeling.pretrained.fallback_spec import needs_own_code
from aviary.modeling.pretrained.rerank_spec import ANSWERS, read_rerank_spec
from aviary.modeling.spec import read_spec


class PoolingEngine:
    """The `Engine` for embedding and reranking: it encodes each input once, and pools its states."""

    _encoder: Encoder

    def __init__(
        self,
        config: ModelConfig,
        folder: Path,
        device: str,
        threads: int = 1,
        vocabulary: Vocabulary | None = None,
    ) -> None:
        """Load the encoder and its heads, and run a trial input.

        `vocabulary` is needed for a language model that reranks by its yes and no tokens.
        """
        self._is_native = runs_natively(config, checkpoint := Checkpoint(folder))
        self._normalizes, self._dimensions, self._heads = False, None, []
        if embeds := task_of(config, checkpoint) == "embed":
            spec = read_embedding_spec(checkpoint)
            self._pooling, self._normalizes, self._dimensions = spec.pooling, spec.normalize, spec.dimensions
            self._heads, longest = [read_dense(checkpoint, module) for module in spec.dense], spec.max_tokens
        else:
            scoring = read_rerank_spec(checkpoint, None)
            self._pooling, longest = (
                "cls" if native_encoder(checkpoint) == "bert" else "lasttoken",
                scoring.max_tokens,
            )
            self._heads = _read_scorer(checkpoint, vocabulary) if self._is_native else []
            self._heads += [Head(torch.ones(1, 1), None, "Sigmoid")] * scoring.sigmoid
        self.limits = embedding_limits(config, longest, is_native=self._is_native)
        self._waiting: dict[Hashable, Job] = {}
        self._queue: FairQueue[Hashable] = FairQueue(self.limits.max_sequences)
        if self._is_native:
            self._load_native(config, checkpoint, device, threads)
        else:
            self._load_pretrained(config, checkpoint, device, threads, classifies=not embeds)
        try:  # Fail at load, or each request would kill a worker.
            self._finish(self._encoder.encode([Text((0, 0))])[0][:1])
        except Exception as error:
            raise SetupError(
                f"{folder}: the model cannot embed a text: {str(error).partition(chr(10))[0]}"
            ) from None

    def _load_native(self, config: ModelConfig, checkpoint: Checkpoint, device: str, threads: int) -> None:
        """Load the encoder on Aviary's kernels: a BERT, or a decoder used as an encoder."""
        limits, init = self.limits, config.engine_config.model_init_kwargs
        kernels = select_kernels(resolve_dtype(config), threads, device)
        capacity = BatchLimits(limits.prefill_tokens, limits.max_sequences, limits.context)
        if native_encoder(checkpoint) == "bert":
            capacity = capacity._replace(rows=max(capacity.rows, limits.context))
            self._encoder = BertEncoder(checkpoint, kernels, init.weight_bits, capacity)
        else:
            self._encoder = DecoderEncoder(checkpoint.folder, kernels, init, capacity)
        self.kernels, self.weight_bytes = kernels.name, kernels.weight_bytes

    def _load_pretrained(
        self, config: ModelConfig, checkpoint: Checkpoint, device: str, threads: int, *, classifies: bool
    ) -> None:
        """Load the encoder on transformers, with its classification head if it `classifies`."""
        # Imported late, because it is slow to load.
        from aviary.modeling.encoders.pretrained import PretrainedEncoder

        init = config.engine_config.model_init_kwargs
        own_code = needs_own_code(checkpoint, trust_remote_code=init.trust_remote_code)
        torch.set_num_threads(threads)
        dtype = "float32" if init.dtype == "auto" else init.dtype
        self._encoder = model = PretrainedEncoder(
            checkpoint.folder, dtype, device, classifies=classifies, has_own_code=own_code
        )
        self.kernels, self.weight_bytes = "transformers", model.weight_bytes

    def prepare(self, job: Job) -> Job:
        """Return the job as it is: an input to embed needs no preparing."""
        return job

    def add(self, key: Hashable, prepared: Job, index: int = 0) -> None:
        """Queue a job under `key`. `index` is its place in its request."""
        self._waiting[key] = prepared
        self._queue.add(key, prepared.tenant, prepared.priority, prepared.background, index)

    def abort(self, key: Hashable) -> None:
        """Drop a job, if it is still queued."""
        if self._waiting.pop(key, None):
            self._queue.remove(key, had_turn=False)

    def load(self) -> Load:
        """Return a `Load` with the number of queued inputs. No input is running between steps."""
        return Load(queued=len(self._waiting))

    def progress(self) -> int:
        """Return a counter that grows while the encoder computes, to tell a slow step from a hang."""
        return self._encoder.progress()

    def step(self) -> list[tuple[Any, Delta]]:
        """Encode one batch of queued inputs, and return each job's key with its vector or score."""
        if not (keys := self._next_batch()):
            return []
        began = time.monotonic()
        jobs = [self._waiting.pop(key) for key in keys]
        for key in keys:
            self._queue.remove(key, had_turn=True)
        states = self._encoder.encode([Text(job.prompt, job.first_text) for job in jobs])
        pooled = torch.stack(
            [self._pool(rows[job.unpooled :]) for rows, job in zip(states, jobs, strict=True)]
        )
        vectors, seconds = self._finish(pooled), time.monotonic() - began
        return [
            (key, Delta(embedding=_as_bytes(vector, job.dimensions), prefill_s=seconds, finish="stop"))
            for key, job, vector in zip(keys, jobs, vectors, strict=True)
        ]

    def _next_batch(self) -> list[Hashable]:
        """Return the keys of the next inputs, at least one and up to the token quota. They stay queued.

        Background work never joins a batch with live work.
        """
        keys: list[Hashable] = []
        longest = total = 0
        for key in self._queue.next_batch():
            job = self._waiting[key]
            longest, total = max(longest, len(job.prompt)), total + len(job.prompt)
            size = total if self._is_native else longest * (len(keys) + 1)  # transformers pads a batch.
            quota = self.limits.prefill_tokens // (BACKGROUND_PART if job.background else 1)
            if (job.background and self._queue.has_live_work) or (keys and size > quota):
                break
            keys.append(key)
        return keys

    def _pool(self, states: torch.Tensor) -> torch.Tensor:
        """Reduce one input's hidden states to a vector: their mean or maximum, the first or the last."""
        if self._pooling in ("mean", "max"):
            return states.mean(0) if self._pooling == "mean" else states.amax(0)
        return states[0 if self._pooling == "cls" else -1]

    def _finish(self, vectors: torch.Tensor) -> torch.Tensor:
        """Apply the heads to pooled states, and then normalize and shorten them if the checkpoint says so."""
        for head in self._heads:
            vectors = head(vectors)
        return (torch.nn.functional.normalize(vectors) if self._normalizes else vectors)[
            :, : self._dimensions
        ]


def _as_bytes(vector: torch.Tensor, dimensions: int | None) -> bytes:
    """Serialize a vector as float32, after cutting it to `dimensions` and normalizing it, if given."""
    if dimensions:
        vector = torch.nn.functional.normalize(vector[:dimensions], dim=0)
    return vector.numpy().astype("<f4").tobytes()


def _read_scorer(checkpoint: Checkpoint, vocabulary: Vocabulary | None) -> list[Head]:
    """Load the layers of a reranker's scoring head: its classifier, or the output rows for yes and no."""
    if checkpoint.is_classifier:
        return read_classifier(checkpoint)
    pieces = vocabulary.pieces if vocabulary else ()
    if not all(answer.encode() in pieces for answer in ANSWERS):
        raise SetupError(
            f"{checkpoint.folder}: to rerank, a language model needs a token for yes and one for no."
        )
    return [
        read_yes_no_head(
            checkpoint, read_spec(checkpoint).family, [pieces.index(answer.encode()) for answer in ANSWERS]
        )
    ]

"""Makes the jobs of a model that embeds, reranks or transcribes."""

import secrets
from collections.abc import Callable
from dataclasses import replace

from aviary.config.schema import EngineConfig
from aviary.engine.inputs.embedding_input import EmbeddingInput
from aviary.engine.inputs.pairs import PairInput
from aviary.engine.inputs.tokenizer import ModelTokenizer
from aviary.engine.limits import Limits
from aviary.engine.request import Job, Prepared, Prompt, Request, Sampling, Task, Tokens
from aviary.errors import InvalidRequest
from aviary.modeling.pretrained.embedding_spec import read_embedding_spec
from aviary.modeling.pretrained.rerank_spec import read_rerank_spec
from aviary.modeling.speech.tokens import WhisperTokens

Tokenize = Callable[[Prompt, Limits, Request, str], Tokens]  # It refuses what is too long.

_CUT_WARNING = "Some inputs were longer than the limit, and only their beginnings were read."


class WholeInput:
    def __init__(self, engine: EngineConfig, task: Task, tokenizer: ModelTokenizer) -> None:
        self._tokenizer, self._truncation, checkpoint = (
            tokenizer,
            engine.truncate_prompt_tokens,
            tokenizer.checkpoint,
        )
        if task == "embed":
            self._embedding = EmbeddingInput(read_embedding_spec(checkpoint), tokenizer)
        elif task == "rerank":
            self._pairs = PairInput(read_rerank_spec(checkpoint, engine.rerank_prompt), tokenizer)
        elif task == "transcribe":
            self._whisper = WhisperTokens(checkpoint, tokenizer.vocabulary.pieces)

    def prepare(self, request: Request, limits: Limits, tokenize: Tokenize) -> Prepared:
        """Return the jobs of a request to embed, rerank or transcribe. Its task must be the model's."""
        blank = Job(
            prompt=(),
            sampling=Sampling(max_tokens=0),
            tenant=request.tenant,
            priority=request.priority,
            background=request.background,
        )
        if request.task == "transcribe":
            return self._prepare_recording(request, limits, blank)
        prepare = self._prepare_texts if request.task == "embed" else self._prepare_pairs
        return prepare(request, limits, tokenize, blank)

    def _cut_length(self, request: Request, limits: Limits) -> int | None:
        """Return the length that the request or the model file cuts inputs to, if either does."""
        if not (kept := request.keep_first_tokens or self._truncation):
            return None
        return limits.max_input if kept < 0 else min(kept, limits.max_input)

    def _prepare_texts(self, request: Request, limits: Limits, tokenize: Tokenize, blank: Job) -> Prepared:
        embedding, most = self._embedding, self._cut_length(request, limits)
        prefix, dimensions = (
            embedding.prefix(request.input_type),
            embedding.shortened_width(request.dimensions),
        )
        prefix_tokens, jobs, total, truncated = embedding.count_unpooled(prefix), [], 0, 0
        for index, given in enumerate(request.prompts):
            text = given if isinstance(given, tuple) else f"{prefix}{given}"
            if most:
                text, is_cut = embedding.truncate(text, most)
                truncated += is_cut
            tokens = tokenize(text, limits, request, _name_input(request, index))
            request.check_total(total := total + len(tokens))
            # A short text may merge into the prefix's last token, and something must be left to pool.
            unpooled = 0 if isinstance(given, tuple) else min(prefix_tokens, len(tokens) - 1)
            jobs.append(replace(blank, prompt=tokens, unpooled=unpooled, dimensions=dimensions))
        return Prepared(
            jobs=tuple(jobs),
            prompt_tokens=total,
            warnings=embedding.warnings(request.prompts),
            truncated=truncated,
        )

    def _prepare_pairs(self, request: Request, limits: Limits, tokenize: Tokenize, blank: Job) -> Prepared:
        pairs, most = self._pairs, self._cut_length(request, limits)
        jobs, total, truncated = [], 0, 0
        for index, pair in enumerate(pairs.encode(request, most or limits.max_input)):
            tokens = tokenize(pair.tokens, limits, request, _name_input(request, index))
            request.check_total(total := total + len(tokens))
            truncated += pair.is_cut
            jobs.append(replace(blank, prompt=tokens, first_text=pair.first_text))
        asked_for_cuts = most or request.document_tokens
        return Prepared(
            jobs=tuple(jobs),
            prompt_tokens=total,
            ignored=("instruction",) if request.instruction and not pairs.takes_instruction else (),
            warnings=(_CUT_WARNING,) if truncated and not asked_for_cuts else (),
            truncated=truncated,
            gives_logits=pairs.gives_logits,
        )

    def _prepare_recording(self, request: Request, limits: Limits, blank: Job) -> Prepared:
        from aviary.engine.inputs.audio import check_recording  # It needs an extra.

        recording = request.recording
        assert recording
        if recording.language and recording.language not in self._whisper.languages:
            known = ", ".join(sorted(self._whisper.languages))
            raise InvalidRequest(f"language must be one of: {known}.", param="language")
        check_recording(recording.content)
        text = str(request.prompts[0]).strip()
        most = max(limits.context // 2 - 1, 1)  # The longest prompt that Whisper was trained with.
        encoded = self._tokenizer.encode(f" {text}", add_special_tokens=False) if text else ()
        words = tuple(token for token in encoded if token < self._whisper.end)
        sampling = Sampling(max_tokens=0, seed=secrets.randbits(63) if recording.temperature else 0)
        return Prepared(
            jobs=(replace(blank, prompt=words[-most:], sampling=sampling, recording=recording),),
            prompt_tokens=0,
            warnings=(f"Only the last {most} tokens of the prompt were read.",) if len(words) > most else (),
        )


def _name_input(request: Request, index: int) -> str:
    return f"{request.param}[{index}]" if len(request.prompts) > 1 else request.param

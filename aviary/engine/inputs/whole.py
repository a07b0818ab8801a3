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

# Tokenizes a prompt, and refuses one that is too long.
Tokenize = Callable[[Prompt, Limits, Request, str], Tokens]

_CUT_WARNING = "Some inputs were longer than the limit, and only their beginnings were read."


class WholeInput:
    """Prepares requests for a model that reads each input whole: to embed, rerank or transcribe it."""

    def __init__(self, engine: EngineConfig, task: Task, tokenizer: ModelTokenizer) -> None:
        """Read the checkpoint's settings for `task`: to embed, to rerank, or Whisper's special tokens."""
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
        """Return the token count to truncate inputs to, from the request or else the config, or None."""
        if not (length := request.keep_first_tokens or self._truncation):
            return None
        return limits.max_input if length < 0 else min(length, limits.max_input)

    def _prepare_texts(self, request: Request, limits: Limits, tokenize: Tokenize, blank: Job) -> Prepared:
        """Return a job for each text to embed, with its prefix and any truncation, built on `blank`."""
        embedding, max_tokens = self._embedding, self._cut_length(request, limits)
        prefix, dimensions = (
            embedding.prefix(request.input_type),
            embedding.shortened_width(request.dimensions),
        )
        prefix_tokens, jobs, total, truncated = embedding.count_unpooled(prefix), [], 0, 0
        for index, given in enumerate(request.prompts):
            text = given if isinstance(given, tuple) else f"{prefix}{given}"
            if max_tokens:
                text, is_cut = embedding.truncate(text, max_tokens)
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
        """Return a job for each pair of a query and a document to rerank, built on `blank`."""
        pairs, max_tokens = self._pairs, self._cut_length(request, limits)
        jobs, total, truncated = [], 0, 0
        for index, pair in enumerate(pairs.encode(request, max_tokens or limits.max_input)):
            tokens = tokenize(pair.tokens, limits, request, _name_input(request, index))
            request.check_total(total := total + len(tokens))
            truncated += pair.is_cut
            jobs.append(replace(blank, prompt=tokens, first_text=pair.first_text))
        asked_for_cuts = max_tokens or request.document_tokens
        return Prepared(
            jobs=tuple(jobs),
            prompt_tokens=total,
            ignored=("instruction",) if request.instruction and not pairs.takes_instruction else (),
            warnings=(_CUT_WARNING,) if truncated and not asked_for_cuts else (),
            truncated=truncated,
            gives_logits=pairs.gives_logits,
        )

    def _prepare_recording(self, request: Request, limits: Limits, blank: Job) -> Prepared:
        """Check a recording and its language, and return its one job, built on `blank`."""
        # Imported late, because it needs the audio extra.
        from aviary.engine.inputs.audio import check_recording

        recording = request.recording
        assert recording
        if recording.language and recording.language not in self._whisper.languages:
            known = ", ".join(sorted(self._whisper.languages))
            raise InvalidRequest(f"language must be one of: {known}.", param="language")
        check_recording(recording.content)
        text = str(request.prompts[0]).strip()
        max_tokens = max(limits.context // 2 - 1, 1)  # The longest prompt that Whisper was trained with.
        encoded = self._tokenizer.encode(f" {text}", add_special_tokens=False) if text else ()
        words = tuple(token for token in encoded if token < self._whisper.end)
        sampling = Sampling(max_tokens=0, seed=secrets.randbits(63) if recording.temperature else 0)
        return Prepared(
            jobs=(replace(blank, prompt=words[-max_tokens:], sampling=sampling, recording=recording),),
            prompt_tokens=0,
            warnings=(f"Only the last {max_tokens} tokens of the prompt were read.",)
            if len(words) > max_tokens
            else (),
        )


def _name_input(request: Request, index: int) -> str:
    """Return how errors name one of a request's inputs, such as input[2]."""
    return f"{request.param}[{index}]" if len(request.prompts) > 1 else request.param

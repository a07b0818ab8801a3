"""Makes the jobs of a model that reads each input once, and draws no tokens."""

from collections.abc import Callable
from dataclasses import replace

from aviary.config.schema import EngineConfig
from aviary.engine.inputs.embedding_input import EmbeddingInput
from aviary.engine.inputs.pairs import PairInput
from aviary.engine.inputs.tokenizer import ModelTokenizer
from aviary.engine.limits import Limits
from aviary.engine.request import Job, Prepared, Prompt, Request, Sampling, Task, Tokens
from aviary.modeling.pretrained.embedding_spec import read_embedding_spec
from aviary.modeling.pretrained.rerank_spec import read_rerank_spec

Tokenize = Callable[[Prompt, Limits, Request, str], Tokens]  # It refuses what is too long.


class WholeInput:
    def __init__(self, engine: EngineConfig, task: Task, tokenizer: ModelTokenizer) -> None:
        self._tokenizer, self._truncation = tokenizer, engine.truncate_prompt_tokens
        self._embedding: EmbeddingInput | None = None
        self._pairs: PairInput | None = None
        if task == "embed":
            self._embedding = EmbeddingInput(read_embedding_spec(tokenizer.checkpoint), tokenizer)
        elif task == "rerank":
            self._pairs = PairInput(read_rerank_spec(tokenizer.checkpoint, engine.rerank_prompt), tokenizer)

    def prepare(self, request: Request, limits: Limits, tokenize: Tokenize) -> Prepared:
        blank = Job(
            prompt=(),
            sampling=Sampling(max_tokens=0),
            tenant=request.tenant,
            priority=request.priority,
            background=request.background,
        )
        if request.recording:
            from aviary.engine.inputs.audio import check_recording  # It needs an extra.

            check_recording(request.recording, self._tokenizer.checkpoint)
            return Prepared(jobs=(replace(blank, recording=request.recording),), prompt_tokens=0)
        kept = request.keep_first_tokens or self._truncation
        most = min(kept, limits.max_input) if kept and kept > 0 else limits.max_input
        prefix, jobs, total = self._embedding.prefix(request.input_type) if self._embedding else "", [], 0
        for index, prompt in enumerate(request.prompts):
            param = f"{request.param}[{index}]" if len(request.prompts) > 1 else request.param
            first = unpooled = 0
            if self._pairs:
                if request.document_tokens:
                    prompt = self._tokenizer.cut(str(prompt), min(request.document_tokens, most))
                prompt, first = self._pairs.encode(
                    request.queries[index], str(prompt), request.instruction, most
                )
            elif isinstance(prompt, str):
                prompt = self._tokenizer.encode_beginning(prefix + prompt, most) if kept else prefix + prompt
            elif kept and isinstance(prompt, tuple):
                prompt = prompt[:most]
            tokens = tokenize(prompt, limits, request, param)
            if self._embedding and isinstance(request.prompts[index], str):
                unpooled = self._embedding.unpooled(prefix, len(tokens))
            request.check_total(total := total + len(tokens))
            jobs.append(replace(blank, prompt=tokens, first_text=first, unpooled=unpooled))
        is_idle = request.instruction and self._pairs and not self._pairs.takes_instruction
        return Prepared(
            jobs=tuple(jobs),
            prompt_tokens=total,
            ignored=("instruction",) if is_idle else (),
            warnings=self._embedding.warnings(request.prompts) if self._embedding else (),
        )

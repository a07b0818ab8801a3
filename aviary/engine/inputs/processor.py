"""Checks a request against one model, and turns it into jobs."""

import secrets
from dataclasses import replace
from pathlib import Path
from typing import Any

from pydantic import ValidationError

from aviary.config.schema import ModelConfig, SamplingDefaults
from aviary.engine.inputs.embedding_input import EmbeddingInput
from aviary.engine.inputs.tokenizer import ModelTokenizer
from aviary.engine.inputs.tool_grammar import tool_grammar
from aviary.engine.limits import Limits
from aviary.engine.request import (
    MAX_REQUEST_TOKENS,
    Conversation,
    Job,
    Prepared,
    Prompt,
    Request,
    Sampling,
    Tokens,
    Tools,
)
from aviary.engine.sampling.grammar import GrammarCompiler, grammar_for
from aviary.engine.tool_formats import END_THINK, THINK
from aviary.errors import ContextTooLong, InvalidRequest, SetupError, UnsupportedParameter
from aviary.modeling.checkpoint import Checkpoint
from aviary.modeling.pretrained.embedding_spec import read_embedding_spec

_CHECKPOINT_DEFAULTS = ("temperature", "top_k", "top_p", "min_p", "typical_p", "repetition_penalty")
_NOT_FOR_BEAMS = {"temperature": (0, 1), "top_k": (0, -1), "top_p": (1,), "min_p": (0,), "typical_p": (1,)}


class InputProcessor:
    """Safe to use from several threads."""

    def __init__(self, config: ModelConfig, folder: Path) -> None:
        engine = config.engine_config
        self.tokenizer = ModelTokenizer(
            folder,
            engine.generation.prompt_format,
            trust_remote_code=engine.model_init_kwargs.trust_remote_code,
        )
        self._model_id, checkpoint = config.model_id, self.tokenizer.checkpoint
        self._embedding = (
            EmbeddingInput(read_embedding_spec(checkpoint), self.tokenizer)
            if checkpoint.is_embedding_model
            else None
        )
        self._task = "embed" if self._embedding else "generate"
        self._prefix_caching = engine.scheduler.prefix_caching
        self._grammars = GrammarCompiler(self.tokenizer.vocabulary)
        self._defaults = _checkpoint_defaults(checkpoint) | engine.generation.generate_kwargs.model_dump(
            exclude_none=True
        )
        stops = engine.generation.stopping_sequences
        self._stop_tokens = tuple(stop for stop in stops if isinstance(stop, int))
        spelt = [stop for stop in stops if isinstance(stop, tuple)]
        try:
            self.check_tokens(sum(spelt, self._stop_tokens), "generation.stopping_sequences")
        except InvalidRequest as error:
            raise SetupError(str(error)) from None
        texts = (self.tokenizer.vocabulary.decode(tokens, keep_special=True) for tokens in spelt)
        self._stop = (*(stop for stop in stops if isinstance(stop, str)), *filter(None, texts))

    def prepare(self, request: Request, limits: Limits) -> Prepared:
        if request.task != self._task:
            route = "/v1/embeddings" if self._task == "embed" else "/v1/chat/completions or /v1/completions"
            raise InvalidRequest(
                f"{self._model_id} cannot {request.task}. Use it with {route}.", param="model"
            )
        first = request.prompts[0]
        chat = first if isinstance(first, Conversation) else None
        tools = request.tools if request.tools and request.tools.mode != "none" else None
        sampling = self._sampling(request, tools, is_chat=chat is not None)
        prompts, thinking = request.prompts, False
        if chat:
            text = self.tokenizer.chat.render(chat)
            thinking = text.rstrip().endswith(THINK)
            if thinking and sampling.grammar:  # The grammar has no room for thoughts.
                text, thinking = f"{text}{END_THINK}\n\n", False
            prompts = (text,)
        scope = request.tenant if self._prefix_caching else secrets.token_hex()
        seeded = request.sampling.seed is not None or "seed" in self._defaults
        jobs: list[Job] = []
        total = 0
        for prompt in prompts:
            if self._embedding and isinstance(prompt, str):
                tokens = self._tokens(self._embedding.prefix + prompt, limits, request, is_chat=False)
                unpooled = self._embedding.unpooled(len(tokens))
            else:
                tokens, unpooled = self._tokens(prompt, limits, request, is_chat=chat is not None), 0
            total += len(tokens)
            if total * request.choices > MAX_REQUEST_TOKENS:
                raise InvalidRequest(
                    f"The prompts, times the choices, pass {MAX_REQUEST_TOKENS:,} tokens. Split the request.",
                    param=request.param,
                )
            own = replace(
                sampling,
                max_tokens=min(sampling.max_tokens, limits.context - len(tokens)),
                seed=sampling.seed if seeded else secrets.randbits(64),
            )
            job = Job(
                prompt=tokens,
                sampling=own,
                starts_in_reasoning=thinking,
                starts_text=chat is not None or self.tokenizer.has_encoder,
                tenant=request.tenant,
                cache_scope=scope,
                adapter=request.adapter,
                priority=request.priority,
                background=request.background,
                unpooled=unpooled,
            )
            jobs += [replace(job, choice=choice) for choice in range(request.choices)]
        return Prepared(
            jobs=tuple(jobs),
            prompt_tokens=total,
            echoes=tuple(map(self._text_of, prompts)) if request.echo else (),
            tool_format=self.tokenizer.chat.tool_format if tools else None,
            starts_in_reasoning=thinking,
        )

    def check_tokens(self, tokens: Tokens, param: str) -> None:
        size = len(self.tokenizer.vocabulary.pieces)
        if tokens and not 0 <= min(tokens) <= max(tokens) < size:
            bad = min(tokens) if min(tokens) < 0 else max(tokens)
            raise InvalidRequest(
                f"{param} has the token id {bad}; this model's go from 0 to {size - 1}.", param=param
            )

    def _text_of(self, prompt: Prompt) -> str:
        return self.tokenizer.vocabulary.decode(prompt) if isinstance(prompt, tuple) else str(prompt)

    def _tokens(self, prompt: Prompt, limits: Limits, request: Request, *, is_chat: bool) -> Tokens:
        assert not isinstance(prompt, Conversation)
        param, kept = request.param, request.keep_last_tokens
        if isinstance(prompt, str):
            if kept:
                prompt = prompt[-(min(kept, limits.max_input) + 8) * self.tokenizer.longest_piece :]
            # Tokenizing megabytes takes seconds, and the answer is known.
            elif (least := len(prompt) // self.tokenizer.longest_piece) > limits.max_input:
                raise _too_long(f"at least {least}", limits, param)
            prompt = self.tokenizer.encode_chat(prompt) if is_chat else self.tokenizer.encode(prompt)
        prompt = prompt[-kept:] if kept else prompt
        if not prompt:
            raise InvalidRequest(f"{param} is empty, and this model has no token to begin with.", param=param)
        if len(prompt) > limits.max_input:
            raise _too_long(str(len(prompt)), limits, param)
        self.check_tokens(prompt, param)
        return prompt

    def _sampling(self, request: Request, tools: Tools | None, *, is_chat: bool) -> Sampling:
        _check_beams(request)
        if self.tokenizer.has_encoder and request.echo and request.logprobs is not None:
            raise UnsupportedParameter(
                "An encoder-decoder model gives its prompt no probabilities. Leave out echo or logprobs.",
                param="echo",
            )
        self.check_tokens(tuple(request.logit_bias), "logit_bias")
        self.check_tokens(request.stop_token_ids, "stop_token_ids")
        fallback = {
            "max_tokens": 2**31 if request.fallback_max_tokens is None else request.fallback_max_tokens
        }
        settings: dict[str, Any] = fallback | self._defaults | request.sampling.model_dump(exclude_none=True)
        if (request.sampling.min_tokens or 0) > settings["max_tokens"]:
            raise InvalidRequest(
                f"min_tokens exceeds max_tokens, {settings['max_tokens']}.", param="min_tokens"
            )
        if grammar := self._grammar(request, tools):
            if request.sampling.min_tokens:
                raise InvalidRequest(
                    "min_tokens cannot be combined with constrained output.", param="min_tokens"
                )
            settings["min_tokens"] = 0
        stop = tuple(dict.fromkeys(self._stop + request.stop))
        markers = [THINK, END_THINK] if is_chat else []
        if tools:
            markers += [self.tokenizer.chat.tool_format.opener, self.tokenizer.chat.tool_format.closer]
        return Sampling(
            **settings,
            beam_width=request.beam_width,
            length_penalty=request.length_penalty,
            stop=stop,
            # A special token is left out of the text, where a stop string could never match it.
            stop_token_ids=self._stop_tokens + request.stop_token_ids + self._special_tokens(stop),
            logit_bias=request.logit_bias,
            logprobs=request.logprobs,
            prompt_logprobs=request.echo and request.logprobs is not None,
            grammar=grammar,
            shown_tokens=self._special_tokens(tuple(markers)),
        )

    def _special_tokens(self, texts: tuple[str, ...]) -> Tokens:
        tokens = (self.tokenizer.added_tokens.get(text) for text in texts)
        return tuple(
            token for token in tokens if token is not None and token in self.tokenizer.vocabulary.special
        )

    def _grammar(self, request: Request, tools: Tools | None) -> str | None:
        constraint = request.constraint
        grammar = grammar_for(constraint) if constraint else None
        if constraint and grammar:
            self._grammars.check(grammar, constraint.param)
        if tools:
            if constraint and constraint.kind != "json":
                raise InvalidRequest(
                    f"{constraint.param} cannot be combined with tools.", param=constraint.param
                )
            layout, schema = self.tokenizer.chat.tool_format, constraint.value if constraint else None
            if grammar := tool_grammar(tools, layout, self.tokenizer.added_tokens, schema):
                self._grammars.check(grammar, "tools")
        return grammar


def _check_beams(request: Request) -> None:
    if request.beam_width == 1:
        if request.length_penalty != 1:
            raise InvalidRequest(
                "length_penalty applies only with a beam_width above 1.", param="length_penalty"
            )
        return
    if request.choices > request.beam_width:
        raise InvalidRequest(f"n must be at most beam_width, {request.beam_width}.", param="n")
    for name, harmless in _NOT_FOR_BEAMS.items():
        if getattr(request.sampling, name) not in (None, *harmless):
            raise InvalidRequest(f"Beam search does not sample. Leave out {name}.", param=name)


def _too_long(count: str, limits: Limits, param: str) -> ContextTooLong:
    # Clients such as LiteLLM recognise this error by OpenAI's opening words.
    return ContextTooLong(
        f"This model's maximum context length is {limits.context} tokens, and a prompt may have "
        f"{limits.max_input}. Yours has {count} tokens. Shorten it.",
        param=param,
    )


def _checkpoint_defaults(checkpoint: Checkpoint) -> dict[str, Any]:
    given, folder = checkpoint.generation_config, checkpoint.folder
    defaults = {key: given.get(key) for key in _CHECKPOINT_DEFAULTS}
    if given.get("do_sample") is False:
        defaults["temperature"] = 0
    try:
        return SamplingDefaults(**defaults).model_dump(exclude_none=True)
    except ValidationError as error:
        mistake = error.errors()[0]
        raise SetupError(f"{folder}/generation_config.json: {mistake['loc'][0]}: {mistake['msg']}") from None

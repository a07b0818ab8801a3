"""Checks a request against one model, and turns it into jobs."""

import secrets
from bisect import bisect_left
from collections.abc import Mapping
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any

from pydantic import ValidationError

from aviary.config.schema import ModelConfig, SamplingDefaults
from aviary.engine.footprint import name_path
from aviary.engine.formats.description import ChatFormat
from aviary.engine.inputs.allowance import fit_allowances
from aviary.engine.inputs.chat import ChatPrompt
from aviary.engine.inputs.constraints import Constraints
from aviary.engine.inputs.embedding_input import FOREIGN_IDS_ADVICE
from aviary.engine.inputs.images import ImageInput, Images
from aviary.engine.inputs.infill import Infill
from aviary.engine.inputs.tokenizer import ModelTokenizer
from aviary.engine.inputs.whole import WholeInput
from aviary.engine.inputs.windows import WINDOW_CHARACTERS
from aviary.engine.limits import Limits
from aviary.engine.request import (
    Conversation,
    Job,
    Prepared,
    Prompt,
    PromptImage,
    Reasoning,
    Request,
    Sampling,
    Tokens,
    is_low_detail,
)
from aviary.engine.tasks import ROUTES, task_of
from aviary.errors import ContextTooLong, InvalidRequest, SetupError, UnsupportedParameter
from aviary.modeling.checkpoint import Checkpoint
from aviary.modeling.vision.families import read_vision
from aviary.weights.fetch import fetch_adapters

_CHECKPOINT_DEFAULTS = ("temperature", "top_k", "top_p", "min_p", "typical_p", "repetition_penalty")
_NOT_FOR_BEAMS = {"temperature": (0, 1), "top_k": (0, -1), "top_p": (1,), "min_p": (0,), "typical_p": (1,)}
_HUGE_CHARACTERS = 1_000_000  # A shorter message is cheaper to render than to tokenize twice.
_EDGE_TOKENS = 16


class InputProcessor:
    """Validates requests for one model, and renders and tokenizes them into jobs. It is thread-safe."""

    def __init__(self, config: ModelConfig, folder: Path) -> None:
        """Load the tokenizer and sampling defaults of the checkpoint in `folder`, and check the stops."""
        engine = config.engine_config
        self.tokenizer = ModelTokenizer(
            folder,
            engine.generation,
            trust_remote_code=engine.model_init_kwargs.trust_remote_code,
        )
        self._model_id, checkpoint = config.model_id, self.tokenizer.checkpoint
        self._task = task_of(config, checkpoint)
        self._whole = WholeInput(engine, self._task, self.tokenizer)
        self._on_vllm = engine.runner == "vllm"
        has_tower = self._task == "generate" and (
            self._on_vllm or (engine.runner != "jax" and name_path(checkpoint)[0])
        )
        vision = has_tower and read_vision(checkpoint)
        self._images = ImageInput(
            config.model_id, self.tokenizer, vision or None, has_low_detail=not self._on_vllm
        )
        self._prefix_caching = engine.scheduler.prefix_caching
        self._constraints = Constraints(self.tokenizer)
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
        self._adapted = _for_adapters(config, folder, checkpoint)

    def tokenize(self, prompt: str | Conversation, adapter: str, *, add_special_tokens: bool) -> Tokens:
        """Return the tokens of a text or conversation, with the chat template of `adapter` if it has one."""
        own = self._adapted.get(adapter, self)
        if isinstance(prompt, Conversation):
            prompt, pictures = own._images.read(prompt, "messages")
            if pictures:
                chat = own.tokenizer.chat.render(prompt)
                return own._images.tokenize(chat, pictures, own.tokenizer.encode_chat, "messages")[0]
        return own.tokenizer.tokenize(prompt, add_special_tokens=add_special_tokens)

    def prepare(self, request: Request, limits: Limits) -> Prepared:
        """Validate, render and tokenize a request, and return its jobs: one for each choice of each prompt.

        Their `max_tokens` is cut to the context, and to the key's budget.
        """
        if own_processor := self._adapted.get(request.adapter):
            return own_processor.prepare(request, limits)
        return fit_allowances(request, self._make_jobs(request, limits))

    def _make_jobs(self, request: Request, limits: Limits) -> Prepared:
        """Render, tokenize and validate a request's prompts, and return their jobs before any budget cut."""
        if request.task != self._task:
            raise InvalidRequest(
                f"{self._model_id} cannot {request.task}. Use it with {ROUTES[self._task]}.", param="model"
            )
        if self._task != "generate":
            return self._whole.prepare(request, limits, self._tokens)
        first, prompts = request.prompts[0], request.prompts
        pictures: Images = {}
        if isinstance(first, Conversation):
            first, pictures = self._images.read(first, request.param)
        if pictures and (request.keep_last_tokens or request.prompt_logprobs is not None):
            name = "truncate_prompt_tokens" if request.keep_last_tokens else "prompt_logprobs"
            raise UnsupportedParameter(f"{name} does not work with images. Remove it.", param=name)
        tools = request.tools if request.tools and request.tools.mode != "none" else None
        chat = self._render(first, pictures, limits, request) if isinstance(first, Conversation) else None
        bound = self._constraints.bind(request.constraint, tools, chat)
        sampling = self._sampling(request, bound.grammar)
        layout = self.tokenizer.chat.findings.format if chat else None
        reasoning, images, unexpanded = None, tuple[PromptImage, ...](), tuple[int, ...]()
        ignores_detail = self._on_vllm and any(map(is_low_detail, pictures))
        if chat and layout:
            prompts, sampling = (chat.text,), self._for_turn(sampling, layout, with_tools=bool(tools))
            if pictures:
                encode = partial(self._tokens, limits=limits, request=request, param=request.param)
                tokens, images = self._images.tokenize(chat, pictures, encode, request.param)
                prompts = (tokens,)
                unexpanded = self._images.tokenize_unexpanded(chat) if self._on_vllm else ()
            reasoning = self._reasoning(chat)
        elif request.suffix is not None:
            infill = Infill(self.tokenizer)
            prompts = tuple(infill.write(self._text_of(prompt), request.suffix) for prompt in prompts)
            sampling = replace(sampling, stop_token_ids=sampling.stop_token_ids + infill.end_tokens)
        scope = self._cache_scope(request) or secrets.token_hex()
        seeded = request.sampling.seed is not None or "seed" in self._defaults
        fresh_seed = int(request.stream, 16) if request.stream else secrets.randbits(64)
        prediction = self._tokenize_prediction(request.prediction, limits) if request.prediction else ()
        call_opener = layout.tools.fixed_opener if layout and tools and self._prefix_caching else None
        jobs: list[Job] = []
        total = 0
        for index, prompt in enumerate(prompts):
            param = f"{request.param}[{index}]" if len(prompts) > 1 else request.param
            tokens = self._tokens(prompt, limits, request, param)
            total += len(tokens)
            request.check_total(total * request.choices)
            own = replace(
                sampling,
                max_tokens=min(sampling.max_tokens, limits.context - len(tokens)),
                seed=sampling.seed if seeded else (fresh_seed + index) % 2**64,
            )
            job = Job(
                prompt=tokens,
                sampling=own,
                prediction=prediction,
                call_opener=call_opener,
                reasoning=reasoning,
                starts_text=(isinstance(first, Conversation) and first.ending != "continue")
                or self.tokenizer.has_encoder,
                tenant=request.tenant,
                stream=request.stream,
                cache_scope=scope,
                adapter=request.adapter,
                priority=request.priority,
                background=request.background,
                is_offline=request.is_offline,
                images=images,
                unexpanded_prompt=unexpanded,
                is_repeatable=seeded or bool(request.stream),
            )
            jobs += [job, *(replace(job, choice=choice) for choice in range(1, request.choices))]
        return Prepared(
            jobs=tuple(jobs),
            prompt_tokens=total,
            echoes=tuple(map(self._text_of, prompts)) if request.echo else (),
            chat_format=layout,
            begins=chat.begins if chat else "turn",
            ignored=(chat.ignored if chat else ()) + bound.ignored + ("detail",) * ignores_detail,
            warnings=self._images.check(images, request.param) if images else (),
        )

    def _tokenize_prediction(self, text: str, limits: Limits) -> Tokens:
        """Tokenize a request's predicted output, and refuse one that is longer than the context."""
        tokens = self.tokenizer.encode(text, add_special_tokens=False, max_tokens=limits.context)
        if len(tokens) > limits.context:
            raise InvalidRequest(
                f"prediction is longer than the model's context of {limits.context} tokens. Shorten it.",
                param="prediction",
            )
        self.check_tokens(tokens, "prediction")
        return tokens

    def _cache_scope(self, request: Request) -> str | None:
        """Return the key, of tenant and cache salt, that isolates a request's prefix cache. None if off."""
        is_cached = self._prefix_caching and self._task == "generate"
        return f"{request.tenant}\0{request.cache_salt}" if is_cached else None

    def _render(
        self, conversation: Conversation, images: Images, limits: Limits, request: Request
    ) -> ChatPrompt:
        """Render a conversation. With `may_truncate`, drop the fewest old exchanges for an answer to fit.

        If even the last exchange is too long, it is returned for the caller to refuse.
        """
        render, messages = self.tokenizer.chat.render, conversation.messages
        if not conversation.may_truncate:
            if not request.keep_last_tokens and not images:
                for message in messages:
                    self._refuse_huge_message(message, limits, request.param)
            return render(conversation)
        starts = [0, *[at for at, message in enumerate(messages) if message["role"] == "user"][1:]]
        answer = min(request.sampling.max_tokens or limits.context, limits.context // 4)
        prompt_limit = min(limits.max_input, limits.context - answer)

        def starting_at(start: int) -> ChatPrompt:
            """Render the conversation from message `start` on, with the system messages before it."""
            system_messages = tuple(message for message in messages[:start] if message["role"] == "system")
            return render(replace(conversation, messages=system_messages + messages[start:]))

        def fits(start: int) -> bool:
            """Return whether the conversation from message `start` on leaves enough tokens for an answer."""
            chat = starting_at(start)
            left = prompt_limit - self._images.count_tokens(chat, images)
            return (
                len(self.tokenizer.encode(chat.text, max_tokens=left, scope=self._cache_scope(request)))
                <= left
            )

        return starting_at(starts[0 if fits(0) else bisect_left(starts, True, hi=len(starts) - 1, key=fits)])

    def _refuse_huge_message(self, message: Mapping[str, Any], limits: Limits, param: str) -> None:
        """Refuse a user's message that is too long by itself, before a template makes copies of it."""
        content = message.get("content")
        if message["role"] != "user" or not isinstance(content, str) or len(content) < _HUGE_CHARACTERS:
            return
        # Templates may trim a message, and the tokens at its edges may merge with their markup.
        enough = limits.max_input + _EDGE_TOKENS
        if len(self.tokenizer.encode(content.strip(), add_special_tokens=False, max_tokens=enough)) > enough:
            raise _too_long(f"at least {limits.max_input + 1}", limits, param)

    def _for_turn(self, sampling: Sampling, layout: ChatFormat, *, with_tools: bool) -> Sampling:
        """Return `sampling` for a chat answer, with the special tokens that the output parser needs kept.

        Tokens that begin the next turn become stop tokens, unless `ignore_eos` is set. `with_tools` lets the
        answer go on past an end token if a tool call follows it.
        """
        added = self.tokenizer.added_tokens
        shown = self.tokenizer.added_tokens_in(layout.markup(with_tools=with_tools))
        next_turn = (
            () if sampling.ignore_eos else (added[marker] for marker in layout.next_turn if marker in added)
        )
        may_call_late = with_tools and layout.end_before_calls and not sampling.ignore_eos
        return replace(
            sampling,
            shown_tokens=tuple(shown.values()),
            stop_token_ids=(*sampling.stop_token_ids, *next_turn),
            unless_followed=(added[layout.end_before_calls], layout.tools.opener) if may_call_late else None,
        )

    def _reasoning(self, chat: ChatPrompt) -> Reasoning | None:
        """Return the markers and the budget of the answer's reasoning, or None if it can have none."""
        markers = self.tokenizer.chat.findings.format.reasoning
        if chat.begins == "content" or not (markers.opener or chat.begins == "reasoning"):
            return None
        closing = (
            () if chat.budget is None else self.tokenizer.encode(markers.closer, add_special_tokens=False)
        )
        return Reasoning(*markers, chat.begins == "reasoning", chat.budget, closing)

    def check_tokens(self, tokens: Tokens, param: str) -> None:
        """Raise InvalidRequest, naming `param`, if a token id is outside the vocabulary."""
        size = len(self.tokenizer.vocabulary.pieces)
        if tokens and not 0 <= min(tokens) <= max(tokens) < size:
            bad = min(tokens) if min(tokens) < 0 else max(tokens)
            advice = f" {FOREIGN_IDS_ADVICE}" if self._task == "embed" else ""
            raise InvalidRequest(
                f"{param} has the token id {bad}; this model's go from 0 to {size - 1}.{advice}", param=param
            )

    def _text_of(self, prompt: Prompt) -> str:
        """Return a prompt as text, decoding it if it is token ids."""
        return self.tokenizer.vocabulary.decode(prompt) if isinstance(prompt, tuple) else str(prompt)

    def _tokens(self, prompt: Prompt, limits: Limits, request: Request, param: str) -> Tokens:
        """Tokenize a prompt, truncate it if the request says so, and refuse it if it is too long."""
        assert not isinstance(prompt, Conversation)
        keep_last, is_chat = request.keep_last_tokens, isinstance(request.prompts[0], Conversation)
        keep_last = limits.max_input if keep_last == -1 else keep_last
        may_have_unknown_ids = not isinstance(prompt, str) or self.tokenizer.outgrows_model
        if isinstance(prompt, str):
            encode_whole = self.tokenizer.encode_chat if is_chat else self.tokenizer.encode
            encode = partial(encode_whole, scope=self._cache_scope(request))
            if keep_last:
                prompt = encode(self.tokenizer.find_ending(prompt, min(keep_last, limits.max_input + 1)))
            elif len(prompt) <= WINDOW_CHARACTERS:
                prompt = encode(prompt)
            elif len(prompt := encode(prompt, max_tokens=limits.max_input)) > limits.max_input:
                raise _too_long(f"at least {len(prompt)}", limits, param)
        prompt = prompt[-keep_last:] if keep_last else prompt
        if not prompt:
            raise InvalidRequest(f"{param} is empty, and this model has no token to begin with.", param=param)
        if len(prompt) > limits.max_input:
            raise _too_long(str(len(prompt)), limits, param)
        if may_have_unknown_ids:
            self.check_tokens(prompt, param)
        return prompt

    def _sampling(self, request: Request, grammar: str | None) -> Sampling:
        """Merge the request's sampling settings over the model's defaults, and validate them."""
        _check_beams(request)
        scored = (
            request.logprobs if request.echo and request.logprobs is not None else request.prompt_logprobs
        )
        if self.tokenizer.has_encoder and scored is not None:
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
        if grammar:
            if request.sampling.min_tokens:
                raise InvalidRequest(
                    "min_tokens cannot be combined with constrained output.", param="min_tokens"
                )
            settings["min_tokens"] = 0
        stop = tuple(dict.fromkeys(self._stop + request.stop))
        # A special token is left out of the text, where a stop string could never match it.
        within = {} if request.shows_special else self.tokenizer.find_special_tokens("\0".join(stop))
        return Sampling(
            **settings,
            beam_width=request.beam_width,
            length_penalty=request.length_penalty,
            stop=stop,
            stop_token_ids=self._stop_tokens + request.stop_token_ids,
            tokens_in_stops=tuple(within.values()),
            keeps_stop=request.keeps_stop,
            shows_special=request.shows_special,
            logit_bias=request.logit_bias,
            logprobs=request.logprobs,
            prompt_logprobs=scored,
            grammar=grammar,
        )


def _check_beams(request: Request) -> None:
    """Raise InvalidRequest if the beam search settings conflict with the request's other ones."""
    if request.beam_width == 1:
        if request.length_penalty != 1:
            raise InvalidRequest(
                "length_penalty applies only with a beam_width above 1.", param="length_penalty"
            )
        return
    if request.choices > request.beam_width:
        raise InvalidRequest(f"n must be at most beam_width, {request.beam_width}.", param="n")
    for name, neutral_values in _NOT_FOR_BEAMS.items():
        if getattr(request.sampling, name) not in (None, *neutral_values):
            raise InvalidRequest(f"Beam search does not sample. Leave out {name}.", param=name)


def _too_long(count: str, limits: Limits, param: str) -> ContextTooLong:
    """Return the error for the prompt in `param`, whose `count` of tokens is over the limit."""
    whose = param if param.endswith("]") else "Yours"
    # Clients such as LiteLLM recognise this error by OpenAI's opening words.
    return ContextTooLong(
        f"This model's maximum context length is {limits.context} tokens, and a prompt may have "
        f"{limits.max_input}. {whose} has {count} tokens. Shorten it.",
        param=param,
    )


def _for_adapters(config: ModelConfig, folder: Path, base: Checkpoint) -> dict[str, InputProcessor]:
    """Return a processor for each LoRA adapter that has a chat template of its own.

    A template in the model file overrides those.
    """
    engine, by_template, processors = config.engine_config, {}, {}
    if engine.generation.chat_template or engine.generation.prompt_format:
        return {}
    for name, adapter in zip(config.served_ids[1:], fetch_adapters(engine, weights=False), strict=True):
        if isinstance(template := Checkpoint(adapter).chat_template, str) and template != base.chat_template:
            if template not in by_template:
                by_template[template] = InputProcessor(config.with_chat_template(template), folder)
            processors[name] = by_template[template]
    return processors


def _checkpoint_defaults(checkpoint: Checkpoint) -> dict[str, Any]:
    """Return the validated sampling defaults from a checkpoint's generation_config.json."""
    given, folder = checkpoint.generation_config, checkpoint.folder
    defaults = {key: given.get(key) for key in _CHECKPOINT_DEFAULTS}
    if given.get("do_sample") is False:
        defaults["temperature"] = 0
    try:
        return SamplingDefaults(**defaults).model_dump(exclude_none=True)
    except ValidationError as error:
        mistake = error.errors()[0]
        raise SetupError(f"{folder}/generation_config.json: {mistake['loc'][0]}: {mistake['msg']}") from None

"""Helpers that both protocols share for building an upstream request."""

import base64
import re
from collections.abc import Callable, Hashable, Iterator
from dataclasses import dataclass, field
from hashlib import sha256
from typing import Any, NamedTuple

from aviary.config.schema import ModelConfig
from aviary.engine.request import IMAGE_MARK, Conversation, Request, Tools, is_low_detail, read_data_url
from aviary.errors import InvalidRequest, UnsupportedParameter

Json = dict[str, Any]

_FUNCTION_NAME, _CALL_ID = re.compile(r"[\w-]{1,64}", re.ASCII), re.compile(r"[\w-]{1,40}", re.ASCII)
_IMAGE_TYPES = {rb"\x89PNG": "png", rb"\xff\xd8": "jpeg", rb"GIF8": "gif", rb"RIFF....WEBP": "webp"}


class Workaround(NamedTuple):
    """An edit to a request's body, applied if the upstream rejects it with a matching error.

    It is needed because compatible servers differ in which fields they accept.
    """

    error_pattern: str  # A regular expression that the upstream's error must match.
    change: Callable[[], object]
    ignored: tuple[str, ...] = ()  # The caller's parameters that it leaves with no effect.
    memo: Hashable | None = None  # Once it has worked, later requests with the same memo apply it up front.


@dataclass(slots=True)
class Outgoing:
    """A request in an upstream's protocol."""

    path: str
    body: Json
    workarounds: list[Workaround] = field(default_factory=list)
    ignored: list[str] = field(default_factory=list)
    function_names: dict[str, str] = field(default_factory=dict)  # From the name sent to the caller's.

    def offer(self, name: str, value: Any, ignored: tuple[str, ...] = ()) -> None:
        """Set a field of the body, to be removed for a retry if the upstream's error names it.

        `ignored` lists the caller's parameters that are then reported as having no effect.
        """
        self.body[name] = value
        memo = name, repr(value), "tools" in self.body
        self.workarounds.append(Workaround(rf"\b{name}\b", lambda: self.body.pop(name, None), ignored, memo))

    def add_parameters(self, parameters: Json, config: ModelConfig) -> None:
        """Add the caller's parameters. With `drop_params`, each is dropped if the upstream rejects it."""
        for name, value in parameters.items():
            if config.remote.drop_params:
                self.offer(name, value, (name,))
            else:
                self.body[name] = value

    def refuse_parameters(self, names: list[str], config: ModelConfig) -> None:
        """Raise for parameters that the protocol lacks, or with `drop_params` list them as ignored."""
        if names and not config.remote.drop_params:
            raise unsupported(names[0], config)
        self.ignored += names

    def name_function(self, name: str) -> str:
        """Return a tool's name as providers accept it: at most 64 letters, digits, `_` and `-`.

        A changed name is recorded in `function_names`, so that the answer's tool calls get the original back.
        """
        if _FUNCTION_NAME.fullmatch(name):
            return name
        plain = f"{re.sub('[^A-Za-z0-9_-]', '_', name)[:55]}_{sha256(name.encode()).hexdigest()[:8]}"
        self.function_names[plain] = name
        return plain


class Image(NamedTuple):
    media_type: str
    base64: str
    is_low: bool


def unsupported(name: str, config: ModelConfig) -> UnsupportedParameter:
    """Return the error for a parameter that a remote model does not support."""
    return UnsupportedParameter(
        f"{name} is not supported by {config.model_id}, which is on another server. Remove it.", param=name
    )


def read_parameters(request: Request, config: ModelConfig) -> Json:
    """Return the parameters that the request or the model's file sets, by OpenAI's and vLLM's names."""
    generation = config.engine_config.generation
    defaults = vars(generation.generate_kwargs)
    sampling = {name: defaults[name] if own is None else own for name, own in vars(request.sampling).items()}
    others = {
        "stop": list(dict.fromkeys((*generation.stopping_sequences, *request.stop))),
        "stop_token_ids": request.stop_token_ids,
        "logit_bias": request.logit_bias,
        "include_stop_str_in_output": request.keeps_stop,
        "truncate_prompt_tokens": request.keep_last_tokens,
        "cache_salt": request.cache_salt,
    }
    parameters = {name: value for name, value in sampling.items() if value is not None}
    parameters |= {name: value for name, value in others.items() if value}
    parameters |= {"skip_special_tokens": False} if request.shows_special else {}
    parameters |= {"n": request.choices} if request.choices > 1 else {}
    if isinstance(chat := request.prompts[0], Conversation) and (
        options := generation.chat_template_kwargs | dict(chat.template_options)
    ):
        parameters["chat_template_kwargs"] = options
    return parameters


def messages_of(chat: Conversation, config: ModelConfig) -> tuple[Json, ...]:
    """Return the chat's messages, with the model's default system message if it has none."""
    default = config.engine_config.generation.default_system_message
    if default and not any(message["role"] == "system" for message in chat.messages):
        return {"role": "system", "content": default}, *chat.messages
    return chat.messages


def callable_functions(tools: Tools) -> list[Json]:
    """Return the tool definitions to send: the allowed ones, or all if one is forced by name."""
    if tools.mode == "required" and len(tools.allowed) == 1:
        return list(tools.functions)
    allowed = set(tools.allowed)
    return [function for function in tools.functions if function["name"] in allowed]


def plain_call_id(call_id: str) -> str:
    """Return a tool call id that every provider accepts, hashing it if necessary."""
    return call_id if _CALL_ID.fullmatch(call_id) else f"call_{sha256(call_id.encode()).hexdigest()[:24]}"


def split_content(message: Json, param: str) -> Iterator[str | Image]:
    """Yield a message's texts and decoded images in order. A bad image's error names the field `param`."""
    images = message.get("images")
    for piece in IMAGE_MARK.split(message["content"]) if images else [message["content"]]:
        if images and piece in images:
            yield _read_image(images[piece], is_low_detail(piece), param)
        elif piece:
            yield piece


def _read_image(source: str | bytes, is_low: bool, param: str) -> Image:
    """Return an image, given as bytes or a data URL, as base64 with its detected media type.

    `is_low` is OpenAI's `detail: low`. Raise InvalidRequest for the field `param` unless it is PNG, JPEG, GIF
    or WebP.
    """
    content = source if isinstance(source, bytes) else read_data_url(source, param)
    for signature, kind in _IMAGE_TYPES.items():
        if re.match(signature, content, re.DOTALL):
            return Image(f"image/{kind}", base64.b64encode(content).decode(), is_low)
    raise InvalidRequest("An image for a remote model must be a PNG, JPEG, GIF or WebP file.", param=param)

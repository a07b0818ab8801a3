"""Puts a conversation's images into its prompt. Their sizes alone say how many tokens they take."""

import re
import secrets
import threading
from collections.abc import Callable, Iterable, Mapping
from dataclasses import replace
from functools import cached_property, partial
from hashlib import sha256
from typing import TYPE_CHECKING, Any, NamedTuple

from cachetools import LRUCache

from aviary.engine.inputs.chat import ChatPrompt
from aviary.engine.inputs.tokenizer import ModelTokenizer
from aviary.engine.request import (
    IMAGE_MARK,
    MAX_IMAGE_BYTES,
    MAX_IMAGES,
    Conversation,
    PromptImage,
    Tokens,
    is_low_detail,
    read_data_url,
)
from aviary.errors import InvalidRequest, UnsupportedParameter
from aviary.extras import missing_extra
from aviary.modeling.vision.families import Layout, Vision

if TYPE_CHECKING:
    from aviary.modeling.vision.pictures import PictureProcessor

_CHECK_CACHE_SIZE = 1024
# A request's new images are decoded up to this many pixels before it is accepted. The worker finds damage in
# the rest, which takes turns and can be stopped.
_CHECKED_PIXELS = 16_000_000
# A random prefix that marks, through the template, an image token that a caller wrote as text.
_LITERAL = secrets.token_hex(16)


class MeasuredImage(NamedTuple):
    """An image file, with its hash and the layout of its tokens."""

    content: bytes
    digest: bytes
    is_low: bool
    layout: Layout


Images = Mapping[str, MeasuredImage]  # A request's images, by their marks.


class ImageInput:
    """Validates one model's images, and expands their placeholders in prompts."""

    def __init__(
        self, model_id: str, tokenizer: ModelTokenizer, vision: Vision | None, *, has_low_detail: bool = True
    ) -> None:
        """Set up for a model's `vision`, or with None refuse all images.

        Without `has_low_detail`, a request for low detail is ignored.
        """
        self._model_id, self._tokenizer, self._vision = model_id, tokenizer, vision
        self._has_low_detail = has_low_detail
        # By digest, for the images that have been checked.
        self._has_more_frames: LRUCache[bytes, bool] = LRUCache(_CHECK_CACHE_SIZE)
        self._checking = threading.Lock()

    @cached_property
    def _processor(self) -> "PictureProcessor":
        """The checkpoint's image processor, loaded at first use."""
        from aviary.modeling.vision.pictures import PictureProcessor

        assert self._vision
        return PictureProcessor(self._tokenizer.checkpoint.folder, self._vision)

    def _name(self, role: str) -> str:
        """Return the text of the special token that has this role in the vision family, such as "image"."""
        assert self._vision
        return self._tokenizer.token_text(self._vision.token(role))

    @cached_property
    def _reserved(self) -> dict[int, str]:
        """The image placeholder tokens, as a map from token id to text."""
        assert self._vision
        return {
            self._vision.token(role): self._name(role) for role in ("image", self._vision.family.placeholder)
        }

    @cached_property
    def _reserved_names(self) -> re.Pattern[str]:
        """A regex for an image token's text (group 2), after the prefix that escapes a user's (group 1)."""
        return re.compile(f"({_LITERAL})?({'|'.join(map(re.escape, self._reserved.values()))})")

    def read(self, conversation: Conversation, param: str) -> tuple[Conversation, Images]:
        """Validate a conversation's images, and work out their token layouts.

        Return the conversation ready for the chat template, and the images keyed by their placeholder texts.
        Raise UnsupportedParameter if the model takes no images.
        """
        sources = {
            mark: each
            for message in conversation.messages
            for mark, each in message.get("images", {}).items()
        }
        if not sources:
            return conversation, {}
        if not self._vision:
            raise UnsupportedParameter(f"{self._model_id} cannot see images. Send it only text.", param=param)
        if missing := missing_extra("vision"):
            raise UnsupportedParameter(missing, param=param)
        if sum(len(IMAGE_MARK.findall(message["content"])) for message in conversation.messages) > MAX_IMAGES:
            raise InvalidRequest(
                f"A request may have {MAX_IMAGES} images. Leave out the oldest.", param=param
            )
        messages = tuple(
            {key: value for key, value in each.items() if key != "images"} for each in conversation.messages
        )
        family, tools = self._vision.family, conversation.tools
        shown = replace(
            conversation,
            messages=self._mark_literals(messages),
            tools=tools and replace(tools, functions=self._mark_literals(tools.functions)),
            answer_schema=self._mark_literals(conversation.answer_schema),
            image_text="".join(map(self._name, (*family.around[:1], family.placeholder, *family.around[1:]))),
        )
        return shown, {
            mark: self._measure(source, self._has_low_detail and is_low_detail(mark), param)
            for mark, source in sources.items()
        }

    def _mark_literals(self, value: Any) -> Any:
        """Escape any image token that a user wrote in a nested value's strings, to keep it plain text."""
        match value:
            case str():
                for name in self._reserved.values():
                    value = value.replace(name, _LITERAL + name)
            case dict():
                return {self._mark_literals(key): self._mark_literals(item) for key, item in value.items()}
            case list() | tuple():
                return type(value)(map(self._mark_literals, value))
        return value

    def _measure(self, source: str | bytes, is_low: bool, param: str) -> MeasuredImage:
        """Check an image's size, and return its bytes, hash and token layout. `source` may be a data URL."""
        # Imported late, because it needs the vision extra.
        from aviary.modeling.vision.pictures import Picture

        content = source if isinstance(source, bytes) else read_data_url(source, param)
        if len(content) > MAX_IMAGE_BYTES:
            raise InvalidRequest(
                f"An image is larger than {MAX_IMAGE_BYTES:,} bytes. Make it smaller.", param=param
            )
        layout = self._processor.lay_out(Picture(content, param), is_low, self._name)
        return MeasuredImage(
            content, sha256(sha256(content).digest() + bytes(is_low)).digest(), is_low, layout
        )

    def count_tokens(self, chat: ChatPrompt, images: Images) -> int:
        """Count the tokens that a rendered prompt's images add to it."""
        layouts = [images[mark].layout for mark in chat.marks if mark in images]
        encode = self._tokenizer.encode
        return sum(
            len(encode(text)) + text.count(self._name("image")) * (run - 1) for text, run, _ in layouts
        )

    def tokenize(
        self, chat: ChatPrompt, images: Images, encode: Callable[[str], Tokens], param: str
    ) -> tuple[Tokens, tuple[PromptImage, ...]]:
        """Tokenize a rendered prompt with `encode`, and expand each image placeholder to its image's tokens.

        Return the tokens, and each image with the positions that it takes.
        """
        assert self._vision
        text, owners = self._lay_out(chat, images, param)
        ordered, tokens = [images[mark] for mark in chat.marks], list[int]()
        runs: list[list[range]] = [[] for _ in ordered]
        image_token, remaining = self._vision.token("image"), iter(owners)
        for token in encode(text):
            if token not in self._reserved:
                tokens.append(token)
            elif (owner := next(remaining, None)) is None:
                tokens += self._spelt_out[token]
            elif token == image_token:
                runs[owner].append(range(len(tokens), len(tokens) + ordered[owner].layout.run))
                tokens += [token] * ordered[owner].layout.run
            else:
                tokens.append(token)
        placed = (
            PromptImage(image.content, image.digest, tuple(own), image.layout.grid, image.is_low)
            for image, own in zip(ordered, runs, strict=True)
        )
        return tuple(tokens), tuple(placed)

    def tokenize_unexpanded(self, chat: ChatPrompt) -> Tokens:
        """Return a rendered prompt's tokens with one placeholder for each image, which vLLM expands."""
        assert self._vision
        placeholder = ("", self._name(self._vision.family.placeholder))
        is_text = (found != placeholder for found in self._reserved_names.findall(chat.text))
        tokens: list[int] = []
        for token in self._tokenizer.encode_chat(self._reserved_names.sub(r"\2", chat.text)):
            tokens += self._spelt_out[token] if token in self._reserved and next(is_text, True) else [token]
        return tuple(tokens)

    @cached_property
    def _spelt_out(self) -> dict[int, Tokens]:
        """For each image token's id, the ordinary tokens that spell its name, for when a user writes it."""
        encode = partial(self._tokenizer.encode, add_special_tokens=False)
        return {token: encode(name[:-1]) + encode(name[-1]) for token, name in self._reserved.items()}

    def _lay_out(self, chat: ChatPrompt, images: Images, param: str) -> tuple[str, list[int | None]]:
        """Replace each image placeholder in a prompt's text by the special tokens that lay that image out.

        Return the text, and for each image token in it the index of its image, or None if a user wrote it.
        Raise InvalidRequest unless the template wrote one placeholder for each image.
        """
        assert self._vision
        placeholder, found = (
            self._name(self._vision.family.placeholder),
            self._reserved_names.findall(chat.text),
        )
        if found.count(("", placeholder)) != len(chat.marks) or not images.keys() >= set(chat.marks):
            raise InvalidRequest(
                f"The chat template wrote {found.count(('', placeholder))} of {placeholder} for "
                f"{len(chat.marks)} images. It must write one for each.",
                param=param,
            )
        marks, owners = enumerate(chat.marks), list[int | None]()

        def expand(match: re.Match[str]) -> str:
            """Return one image token's replacement text, and add its image's index or None to `owners`."""
            if match[0] != placeholder:
                owners.append(None)
                return match[2]
            number, mark = next(marks)
            text = images[mark].layout.text
            owners.extend([number] * len(self._reserved_names.findall(text)))
            return text

        return self._reserved_names.sub(expand, chat.text), owners

    def check(self, images: Iterable[PromptImage], param: str) -> tuple[str, ...]:
        """Decode new images, up to `_CHECKED_PIXELS` in all, and raise InvalidRequest for a damaged one.

        Return a warning if any has more than one frame.
        """
        from aviary.modeling.vision.pictures import Picture

        budget, has_more_frames = _CHECKED_PIXELS, False
        for image in images:
            with self._checking:
                if image.digest not in self._has_more_frames:
                    if (picture := Picture(image.content, param)).pixels > budget:
                        continue
                    budget -= picture.pixels
                    self._has_more_frames[image.digest] = picture.check()
                has_more_frames |= self._has_more_frames[image.digest]
        return ("Only the first frame or page of an image was read.",) if has_more_frames else ()

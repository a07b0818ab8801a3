"""Puts a conversation's images into its prompt."""

import base64
import binascii
import threading
from collections import OrderedDict
from collections.abc import Mapping, Sequence
from dataclasses import replace
from functools import cached_property
from hashlib import sha256
from itertools import groupby
from typing import TYPE_CHECKING, NamedTuple

from aviary.engine.inputs.tokenizer import ModelTokenizer
from aviary.engine.request import IMAGE_MARK, MAX_IMAGE_BYTES, MAX_IMAGES, Conversation, PromptImage, Tokens
from aviary.errors import InvalidRequest, UnsupportedParameter
from aviary.extras import missing_extra
from aviary.modeling.vision.families import Layout, Vision

if TYPE_CHECKING:
    from aviary.modeling.vision.pictures import PictureProcessor

_REMEMBERED = 1024


class Picture(NamedTuple):
    content: bytes
    digest: bytes
    layout: Layout


class ImageInput:
    def __init__(self, model_id: str, tokenizer: ModelTokenizer, vision: Vision | None) -> None:
        self._model_id, self._tokenizer, self._vision = model_id, tokenizer, vision
        self._layouts: OrderedDict[bytes, Layout] = OrderedDict()
        self._decoding = threading.Lock()  # One at a time, since each may take hundreds of megabytes.

    @cached_property
    def _process(self) -> "PictureProcessor":
        from aviary.modeling.vision.pictures import PictureProcessor

        assert self._vision
        return PictureProcessor(self._tokenizer.checkpoint.folder, self._vision)

    def _name(self, role: str) -> str:
        assert self._vision
        return self._tokenizer.token_text(self._vision.token(role))

    def read(self, conversation: Conversation, param: str) -> tuple[Conversation, dict[str, Picture]]:
        """Return it as chat templates take it, and its images by their marks."""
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
        roles = (
            *self._vision.family.around[:1],
            self._vision.family.placeholder,
            *self._vision.family.around[1:],
        )
        shown = replace(conversation, messages=messages, image_text="".join(map(self._name, roles)))
        return shown, {mark: self._open(source, param) for mark, source in sources.items()}

    def _open(self, source: str | bytes, param: str) -> Picture:
        assert self._vision
        content = source if isinstance(source, bytes) else _read_data_url(source, param)
        if len(content) > MAX_IMAGE_BYTES:
            raise InvalidRequest(
                f"An image is larger than {MAX_IMAGE_BYTES:,} bytes. Make it smaller.", param=param
            )
        if not (layout := self._layouts.get(digest := sha256(content).digest())):
            with self._decoding:
                layout = self._vision.family.lay_out(
                    self._vision.config, self._name, self._process(content, param)
                )
                self._layouts[digest] = layout
                if len(self._layouts) > _REMEMBERED:
                    self._layouts.popitem(last=False)
        return Picture(content, digest, layout)

    def expand(self, text: str, marks: Sequence[str], pictures: Mapping[str, Picture], param: str) -> str:
        """Give each image's placeholder in a rendered prompt the tokens that the image takes."""
        assert self._vision
        first, *rest = text.split(placeholder := self._name(self._vision.family.placeholder))
        has_stray = placeholder != self._name("image") and self._name("image") in text
        if len(rest) != len(marks) or has_stray or not pictures.keys() >= set(marks):
            raise InvalidRequest(
                f"The prompt has {len(rest)} of {placeholder} for {len(marks)} images. "
                "Beside images, the text cannot hold the model's own image tokens, "
                "and the chat template must write one for each image.",
                param=param,
            )
        return first + "".join(
            pictures[mark].layout.text + after for mark, after in zip(marks, rest, strict=True)
        )

    def place(self, tokens: Tokens, pictures: Sequence[Picture]) -> tuple[PromptImage, ...]:
        assert self._vision
        token, name, placed, taken = self._vision.token("image"), self._name("image"), [], 0
        positions = [at for at, each in enumerate(tokens) if each == token]
        for content, digest, (text, grid) in pictures:
            own, taken = positions[taken : taken + text.count(name)], taken + text.count(name)
            runs = (
                [at for _, at in run] for _, run in groupby(enumerate(own), lambda pair: pair[1] - pair[0])
            )
            placed.append(
                PromptImage(content, digest, tuple(range(run[0], run[-1] + 1) for run in runs), grid)
            )
        return tuple(placed)


def _read_data_url(url: str, param: str) -> bytes:
    """The bytes say what kind of image it is, whatever the URL claims."""
    header, _, content = url.partition(",")
    try:
        if header.lower().startswith("data:") and header.lower().endswith(";base64"):
            return base64.urlsafe_b64decode(content + "==")
    except (binascii.Error, ValueError):
        pass
    raise InvalidRequest(
        "An image must be a base64 data URL, such as data:image/png;base64,iVBOR...", param=param
    )

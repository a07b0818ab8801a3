"""Estimates token counts without the model's tokenizer, for when its server reports none."""

from typing import NamedTuple

from msgspec import json

from aviary.engine.request import IMAGE_MARK, Conversation, Prompt, Request

UPSTREAM_ANSWER_TOKENS = 16_384  # The limit that a budget puts on an answer that has none.
_BYTES_PER_TOKEN = 4
_LONGEST_TOKEN_BYTES = 16  # Servers stream a token at a time, unless they fall behind.
_TOKENS_PER_MESSAGE, _TOKENS_PER_IMAGE = 4, 1000
# What a server may add: its template's own instructions, and those on how to call tools.
_MAX_PREAMBLE_TOKENS, _MAX_TOOL_PREAMBLE_TOKENS, _MAX_IMAGE_TOKENS = 64, 512, 5000


class PromptSize(NamedTuple):
    likely: int
    most: int  # An upper bound, which counts a token for each byte.


def estimate_text(text: str) -> int:
    """Estimate a text's tokens, at four bytes of UTF-8 each."""
    return -(-len(text.encode(errors="replace")) // _BYTES_PER_TOKEN)


def estimate_piece(text: str) -> int:
    """Estimate the tokens of one streamed piece. A piece that could be a single token counts as one."""
    return 1 if len(text) <= _LONGEST_TOKEN_BYTES else estimate_text(text)


def measure_prompts(request: Request) -> PromptSize:
    """Estimate the likely and maximum token counts of all a request's prompts together."""
    sizes = [measure_prompt(prompt) for prompt in (*request.prompts, *filter(None, [request.suffix]))]
    return PromptSize(*map(sum, zip(*sizes, strict=True)))


def measure_prompt(prompt: Prompt) -> PromptSize:
    """Estimate a prompt's likely and maximum token counts."""
    if isinstance(prompt, Conversation):
        return _measure_conversation(prompt)
    if isinstance(prompt, str):
        return PromptSize(tokens := estimate_text(prompt), _BYTES_PER_TOKEN * tokens + _TOKENS_PER_MESSAGE)
    return PromptSize(len(prompt), len(prompt))


def _measure_conversation(chat: Conversation) -> PromptSize:
    """Estimate a chat's likely and maximum token counts, with its tools, schema and images."""
    described = [chat.tools and chat.tools.functions, chat.answer_schema]
    text_tokens = images = 0
    for message in chat.messages:
        text_tokens += _TOKENS_PER_MESSAGE + estimate_text(message["content"])
        text_tokens += estimate_text(message.get("reasoning_content", ""))
        images += len(IMAGE_MARK.findall(message["content"])) if "images" in message else 0
        described.append(message.get("tool_calls"))
    text_tokens += sum(len(json.encode(each)) for each in described if each) // _BYTES_PER_TOKEN
    preamble = _MAX_PREAMBLE_TOKENS + _MAX_TOOL_PREAMBLE_TOKENS * bool(chat.tools)
    return PromptSize(
        text_tokens + images * _TOKENS_PER_IMAGE,
        text_tokens * _BYTES_PER_TOKEN + images * _MAX_IMAGE_TOKENS + preamble,
    )

"""Renders a conversation as the text of a prompt."""

import inspect
import json
from collections.abc import Sequence
from typing import Any

from aviary.config.schema import PromptFormat
from aviary.engine.request import Conversation, Tools
from aviary.engine.tool_formats import HERMES, ToolFormat, detect_tool_format
from aviary.errors import InvalidRequest

Message = dict[str, Any]

_TOOL_INSTRUCTIONS = """You can call these functions:
{functions}

To call one, answer in exactly this form:
<tool_call>
{{"name": "the function's name", "arguments": {{"a parameter": "its value"}}}}
</tool_call>"""


class ChatRenderer:
    def __init__(self, tokenizer: Any, prompt_format: PromptFormat | None) -> None:
        self._tokenizer, self._prompt_format = tokenizer, prompt_format
        templates = {} if prompt_format else tokenizer.chat_template or {}
        self._templates: dict[str, str] = {"default": templates} if isinstance(templates, str) else templates
        self._own_format = detect_tool_format(
            self._templates.get("tool_use") or self._templates.get("default", "")
        )

    @property
    def tool_format(self) -> ToolFormat:
        return self._own_format or HERMES

    @property
    def writes_special_tokens(self) -> bool:
        """A chat template writes its own BOS. A prompt format leaves that to the tokenizer."""
        return self._prompt_format is None

    def render(self, conversation: Conversation) -> str:
        messages, tools = list(conversation.messages), conversation.tools
        if self._own_format is None:
            messages, tools = _spell_out_tools(messages, tools), None
        if self._prompt_format:
            return apply_prompt_format(self._prompt_format, messages)
        if not self._templates:
            raise InvalidRequest(
                "This model has no chat template. Use /v1/completions, or set generation.prompt_format.",
                param="messages",
            )
        # These would replace the template or change what comes back.
        reserved = {"messages", *inspect.signature(self._tokenizer.apply_chat_template).parameters}
        if taken := reserved & conversation.template_options.keys():
            raise InvalidRequest(
                f"chat_template_kwargs cannot set {taken.pop()}.", param="chat_template_kwargs"
            )
        functions = (
            [{"type": "function", "function": function} for function in tools.functions] if tools else None
        )
        try:
            text: str = self._tokenizer.apply_chat_template(
                messages,
                tools=functions,
                tokenize=False,
                add_generation_prompt=True,
                **conversation.template_options,
            )
        except Exception as error:  # A template is a program: odd messages can make it raise anything.
            raise InvalidRequest(
                f"The model's chat template refused the messages: {error}", param="messages"
            ) from None
        return text


def _spell_out_tools(messages: Sequence[Message], tools: Tools | None) -> list[Message]:
    """Put tools, calls and results into plain turns, for a template that knows none of them."""
    plain: list[Message] = []
    after_result = False
    for message in messages:
        role, parts = message["role"], [message["content"]] if message["content"] else []
        for call in message.get("tool_calls", ()):
            parts.append(f"<tool_call>\n{json.dumps(call['function'], ensure_ascii=False)}\n</tool_call>")
        if role == "tool":
            parts = [plain.pop()["content"]] if after_result else []
            parts.append(f"<tool_response>\n{message['content']}\n</tool_response>")
        after_result = role == "tool"
        plain.append(message | {"role": "user" if after_result else role, "content": "\n".join(parts)})
        plain[-1].pop("tool_calls", None)
    if tools and tools.mode != "none":
        listing = "\n".join(json.dumps(function, ensure_ascii=False) for function in tools.functions)
        # Into the first turn, whatever its role: some templates refuse a system turn.
        instructions, first = _TOOL_INSTRUCTIONS.format(functions=listing), plain[0]["content"]
        plain[0]["content"] = "\n\n".join(
            (first, instructions) if plain[0]["role"] == "system" else (instructions, first)
        )
    return plain


def apply_prompt_format(layout: PromptFormat, messages: Sequence[Message]) -> str:
    def trimmed(text: str) -> str:
        return text.strip() if layout.strip_whitespace else text

    systems = [message["content"] for message in messages if message["role"] == "system"]
    if len(systems) > 1:
        raise InvalidRequest("This model's prompt format takes at most one system message.", param="messages")
    system = systems[0] if systems else layout.default_system_message
    always = layout.add_system_tags_even_if_message_is_empty
    parts, for_first_user = [], ""
    if layout.system_in_user:
        for_first_user = layout.system.format(instruction=system) if systems or system or always else ""
    elif system or always:
        parts.append(layout.system.format(instruction=trimmed(system)))
    for message in messages:
        if message["role"] == "user":
            parts.append(layout.user.format(instruction=trimmed(message["content"]), system=for_first_user))
            for_first_user = ""
        elif message["role"] == "assistant":
            parts.append(layout.assistant.format(instruction=trimmed(message["content"])))
    return "".join(parts) + layout.trailing_assistant

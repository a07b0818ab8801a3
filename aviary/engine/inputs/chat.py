"""Renders a conversation as the text of a prompt."""

import inspect
import json
from collections.abc import Collection, Sequence
from dataclasses import replace
from functools import cached_property
from typing import Any, Literal, NamedTuple

from aviary.config.schema import GenerationConfig, PromptFormat
from aviary.engine.formats.calls import ARGUMENTS, NAMES
from aviary.engine.formats.description import ChatFormat, ReasoningFormat, ToolFormat
from aviary.engine.formats.known import HARMONY, TOOL_FORMATS
from aviary.engine.formats.probing import Findings, Message, Prober
from aviary.engine.formats.traits import Traits
from aviary.engine.inputs.fitting import add_schema_instructions, fittings
from aviary.engine.outputs.answer import Answer
from aviary.engine.request import IMAGE_MARK, Conversation, Delta, Prepared, Thinking, Tools
from aviary.errors import InvalidRequest, SetupError

# For a model that reasons, but whose template takes no effort. The higher ones set no bound.
_BUDGETS = {"minimal": 128, "low": 1024, "medium": 4096}
_TEMPLATE_EFFORTS = {"none": "low", "minimal": "low", "xhigh": "high", "max": "high"}


class ChatPrompt(NamedTuple):
    """A rendered conversation, and where it leaves the model in its turn."""

    text: str
    begins: Literal["turn", "reasoning", "content"]
    may_think: bool
    budget: int | None  # The limit on reasoning tokens.
    ignored: tuple[str, ...]  # The request's reasoning fields that have no effect on this model.
    marks: tuple[str, ...] = ()  # The marks of its images, in order.


class ChatRenderer:
    """Renders conversations with a model's chat template, or with its model file's prompt format."""

    def __init__(self, tokenizer: Any, settings: GenerationConfig, end_texts: Collection[str]) -> None:
        """Choose and check the template of a transformers `tokenizer`. `end_texts` are its end tokens."""
        self._tokenizer, self._settings, self._end_texts = tokenizer, settings, end_texts
        # These would replace the template or change what comes back.
        self._reserved = {"messages", *inspect.signature(tokenizer.apply_chat_template).parameters}
        tokenizer.chat_template = settings.chat_template or tokenizer.chat_template
        templates = {} if settings.prompt_format else tokenizer.chat_template or {}
        self._source = templates if isinstance(templates, str) else "\n".join(templates.values())
        if taken := self._reserved & settings.chat_template_kwargs.keys():
            raise SetupError(f"generation.chat_template_kwargs cannot set {taken.pop()}. Remove it.")
        if settings.chat_template:
            try:
                self._apply([{"role": "user", "content": "Hello"}])
            except Exception as error:
                raise SetupError(f"generation.chat_template cannot be rendered: {error}") from None

    @cached_property
    def findings(self) -> Findings:
        """The model's markup for reasoning and tool calls, and the kinds of input that its template takes.

        They are found once, by rendering test conversations. The model's config can override the markup.
        """
        found = Findings(ChatFormat(tools=TOOL_FORMATS["hermes"]), Traits(), "hermes, as it has no template")
        if self._source:
            found = Prober(self._apply, self._source, self._end_texts).find(_reads_back)
        layout, traits, origin = found
        if (name := self._settings.tool_format) and TOOL_FORMATS[name] != layout.tools:
            layout = HARMONY if name == "harmony" else replace(layout, tools=TOOL_FORMATS[name])
            origin = f"{name}, as the model file says"
        if markers := self._settings.reasoning_format:
            layout = replace(layout, reasoning=ReasoningFormat(markers.start, markers.end), reasons=True)
        return Findings(layout, traits, origin)

    @property
    def writes_special_tokens(self) -> bool:
        """Whether rendered text has its own BOS. A chat template's does, and a prompt format's does not."""
        return self._settings.prompt_format is None

    def render(self, conversation: Conversation) -> ChatPrompt:
        """Render a conversation as prompt text, with reasoning switched on or off as it asks.

        The result also has the reasoning budget, the image placeholders in order, and whether generation
        begins at the start of a turn, inside reasoning or inside content.
        """
        texts = (message["content"] for message in conversation.messages if conversation.image_text)
        return self._render_turn(conversation)._replace(marks=tuple(IMAGE_MARK.findall("".join(texts))))

    def _render_turn(self, conversation: Conversation) -> ChatPrompt:
        """Return a conversation's prompt, its reasoning budget, and whether it ends inside reasoning.

        If reasoning must be off and the template cannot do that, an empty reasoning block is appended. Raise
        InvalidRequest if the model has no chat template.
        """
        if not self._source and not self._settings.prompt_format:
            raise InvalidRequest(
                "This model has no chat template. Use /v1/completions, or set generation.chat_template.",
                param="messages",
            )
        if taken := self._reserved & conversation.template_options.keys():
            raise InvalidRequest(
                f"chat_template_kwargs cannot set {taken.pop()}.", param="chat_template_kwargs"
            )
        (layout, traits, _), thinking = self.findings, conversation.thinking
        text = self._render(conversation, _thinking_variables(thinking, traits))
        opener, closer = (markup.strip() for markup in layout.reasoning)
        has_begun = conversation.ending == "turn" and text.rstrip().endswith(opener)
        reasons = layout.reasons or bool(traits.switch) or has_begun
        ignored = () if reasons or thinking.effort == "none" else thinking.params
        budget = _BUDGETS.get(thinking.effort or "") if reasons and not traits.takes_effort else None
        budget = budget if thinking.budget is None or not reasons else thinking.budget
        if conversation.ending != "turn":
            continued = conversation.messages[-1]["content"] if conversation.ending == "continue" else ""
            is_open = bool(opener) and opener in continued and closer not in continued
            return ChatPrompt(text, "reasoning" if is_open else "content", False, budget, ignored)
        has_ended = text.rstrip().endswith(closer) and not layout.turn_opens_with_closer
        lacks_off_switch = reasons and not traits.switch and not has_ended
        if thinking.effort == "none" and (has_begun or lacks_off_switch):
            text += ("" if has_begun else layout.reasoning.opener) + layout.reasoning.closer
            has_ended = True
        elif not (has_begun or has_ended) and (block := self._block_after_results(conversation)):
            return ChatPrompt(text + block, "turn", False, None, thinking.params)
        if has_begun and not has_ended:
            return ChatPrompt(text, "reasoning", True, budget, ignored)
        return ChatPrompt(text, "turn", reasons and not has_ended, budget, ignored)

    def _block_after_results(self, conversation: Conversation) -> str:
        """Return the empty reasoning block that must begin an answer to tool results, or "" if none must.

        A template that can write neither calls nor reasoning was not made to reason between calls. SmolLM3
        then gives its answer as its reasoning, and goes on to write the user's next turn.
        """
        layout, traits, _ = self.findings
        has_no_loop = traits.switch and not (traits.writes_calls or traits.reasoning_key)
        if not (has_no_loop and conversation.messages[-1]["role"] == "tool"):
            return ""
        asking = Conversation(messages=({"role": "user", "content": "Hi"},))
        switched_off = self._render(asking, _thinking_variables(Thinking("none"), traits))
        opener, closer = (markup.strip() for markup in layout.reasoning)
        return opener + switched_off.rpartition(opener)[2] if switched_off.rstrip().endswith(closer) else ""

    def _apply(self, messages: list[Message], **variables: Any) -> str:
        """Run the chat template on messages as they are, with the model file's variables and these."""
        variables = {"add_generation_prompt": True} | self._settings.chat_template_kwargs | variables
        if self._needs_parts:
            messages = [
                message | {"content": [{"type": "text", "text": message["content"]}]}
                if isinstance(message.get("content"), str)
                else message
                for message in messages
            ]
        return str(self._tokenizer.apply_chat_template(messages, tokenize=False, **variables))

    @cached_property
    def _needs_parts(self) -> bool:
        """Whether the template drops plain text content, and needs a list of parts. Some vision ones do."""

        def shows(content: object) -> bool:
            """Return whether the test text "Owl?" survives rendering a user's message with this `content`."""
            try:
                return "Owl?" in self._tokenizer.apply_chat_template(
                    [{"role": "user", "content": content}], tokenize=False
                )
            except Exception:
                return False

        return not shows("Owl?") and shows([{"type": "text", "text": "Owl?"}])

    def _render(self, conversation: Conversation, variables: dict[str, Any]) -> str:
        """Return a conversation's prompt text, with any default system message, tools and answer schema.

        Ever plainer forms of it are tried until the template accepts one. If none is, raise InvalidRequest.
        """
        messages, tools, ending = conversation.messages, conversation.tools, conversation.ending
        default = self._settings.default_system_message
        if default and not any(message["role"] == "system" for message in messages):
            messages = ({"role": "system", "content": default}, *messages)
        functions = tools.functions if tools and tools.mode != "none" else ()
        instructed = (
            add_schema_instructions(messages, conversation.answer_schema)
            if conversation.answer_schema
            else messages
        )
        variables |= conversation.template_options
        variables |= {
            "add_generation_prompt": ending == "turn",
            "continue_final_message": ending == "continue",
        }
        refusals = []
        for fitted, listed in fittings(
            instructed, functions, self.findings.traits, self.findings.format.tools
        ):
            if conversation.image_text:
                fitted = [
                    _show_images(message, conversation.image_text, as_parts=bool(self._source))
                    for message in fitted
                ]
            if layout := self._settings.prompt_format:
                begun = fitted.pop()["content"] if ending == "continue" else ""
                text = apply_prompt_format(layout, fitted)
                return text.removesuffix(layout.trailing_assistant) if ending == "none" else text + begun
            try:
                return self._apply(fitted, **variables | listed)
            except Exception as error:  # A template is a program: odd messages can make it raise anything.
                refusals.append(error)
        raise InvalidRequest(
            f"The model's chat template refused the messages: {refusals[0]}", param="messages"
        )


def _show_images(message: Message, image_text: str, *, as_parts: bool) -> Message:
    """Replace a message's image marks by image parts, or by `image_text`.

    Templates take a list of parts from the user, and from other roles often only text.
    """
    if len(pieces := IMAGE_MARK.split(message["content"] or "")) == 1:
        return message
    if message["role"] != "user" or not as_parts:
        return message | {"content": image_text.join(pieces[::2])}
    parts = [
        {"type": "image"} if at % 2 else {"type": "text", "text": piece}
        for at, piece in enumerate(pieces)
        if piece
    ]
    return message | {"content": parts}


def _thinking_variables(thinking: Thinking, traits: Traits) -> dict[str, Any]:
    """Return the template variables that switch reasoning on or off, and set its effort."""
    variables: dict[str, Any] = {}
    if traits.switch and (thinking.effort or thinking.is_wanted):
        variables[traits.switch] = thinking.effort != "none"
    if traits.takes_effort and thinking.effort:
        variables["reasoning_effort"] = _TEMPLATE_EFFORTS.get(thinking.effort, thinking.effort)
    return variables


def _reads_back(layout: ToolFormat, turn: str) -> bool:
    """Return whether `layout` parses `turn` as just the dummy tool call that templates are tested with."""
    tools = Tools(functions=({"name": NAMES[0]},), mode="auto", allowed=NAMES[:1], parallel=True)
    answer = Answer(Prepared(jobs=(), prompt_tokens=0, chat_format=ChatFormat(tools=layout)), tools)
    parts = answer.push(Delta(text=turn, finish="stop"))
    return [part.text for part in parts[:1]] == [NAMES[0]] and len(parts) == 2 and _is_probe(parts[1].text)


def _is_probe(arguments: str) -> bool:
    """Return whether a JSON text equals the dummy tool call's `ARGUMENTS`, ignoring whitespace."""
    return "".join(arguments.split()) == json.dumps(ARGUMENTS, separators=(",", ":"))


def apply_prompt_format(layout: PromptFormat, messages: Sequence[Message]) -> str:
    """Render messages as a prompt with the per-role format strings of a config's `prompt_format`."""

    def trimmed(text: str) -> str:
        """Strip a message's text, if the format asks for that."""
        return text.strip() if layout.strip_whitespace else text

    systems = [message["content"] for message in messages if message["role"] == "system"]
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

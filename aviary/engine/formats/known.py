"""Formats that a template does not show in full, and those that a model file can name."""

from collections.abc import Mapping
from typing import Final

from aviary.engine.formats.description import (
    NUMBER,
    THINK,
    CallObject,
    ChatFormat,
    ReasoningFormat,
    Tags,
    ToolFormat,
)


def _listed(opener: str, closer: str = "") -> ToolFormat:
    """Return the format that writes all calls as one JSON list, between `opener` and `closer`."""
    return ToolFormat(opener=f"{opener}[", between=", ", closer=f"]{closer}", keys=CallObject())


def wrapped_json_format(opener: str, closer: str) -> ToolFormat:
    """Return the format that wraps each JSON call in its own pair of tags."""
    return ToolFormat(
        opener=f"{opener}\n", between=f"\n{closer}\n{opener}\n", closer=f"\n{closer}", keys=CallObject()
    )


_DEEPSEEK_CALL = "<｜tool▁call▁begin｜>function<｜tool▁sep｜>"  # noqa: RUF001
_DEEPSEEK_END = "\n```<｜tool▁call▁end｜>"  # noqa: RUF001

TOOL_FORMATS: Final[Mapping[str, ToolFormat]] = {
    "hermes": wrapped_json_format("<tool_call>", "</tool_call>"),
    "llama3": ToolFormat(between="; ", keys=CallObject(arguments="parameters")),
    "mistral": _listed("[TOOL_CALLS]"),
    "granite": _listed("<|tool_call|>"),
    "firefunction": _listed("functools"),
    "pythonic": ToolFormat(opener="[", between=", ", closer="]", arguments="python"),
    "lfm2": ToolFormat(
        opener="<|tool_call_start|>[", between=", ", closer="]<|tool_call_end|>", arguments="python"
    ),
    "qwen3_coder": ToolFormat(
        opener="<tool_call>\n<function=",
        between="\n</function>\n</tool_call>\n<tool_call>\n<function=",
        closer="\n</function>\n</tool_call>",
        after_name=">",
        arguments="tags",
        tags=Tags("\n<parameter=", ">\n", "\n</parameter>", ">\n", "\n</parameter>"),
    ),
    "deepseek": ToolFormat(
        opener=f"<｜tool▁calls▁begin｜>{_DEEPSEEK_CALL}",  # noqa: RUF001
        between=f"{_DEEPSEEK_END}\n{_DEEPSEEK_CALL}",
        closer=f"{_DEEPSEEK_END}<｜tool▁calls▁end｜>",  # noqa: RUF001
        after_name="\n```json\n",
    ),
    "kimi": ToolFormat(
        opener="<|tool_calls_section_begin|><|tool_call_begin|>functions.",
        between="<|tool_call_end|><|tool_call_begin|>functions.",
        closer="<|tool_call_end|><|tool_calls_section_end|>",
        after_name=f":{NUMBER}<|tool_call_argument_begin|>",
    ),
    # The model names the function after the channel, and its template before.
    "harmony": ToolFormat(
        opener="<|channel|>commentary to=functions.",
        after_name=" <|constrain|>json<|message|>",
        other_head=r"(<\|channel\|>\w+ )?to=functions\.(?P<name>[\w.:/-]+) ?(<\|channel\|>\w+)?"
        r" ?(<\|constrain\|> ?)?\w*<\|message\|>",
    ),
}

HARMONY: Final = ChatFormat(
    tools=TOOL_FORMATS["harmony"],
    reasoning=ReasoningFormat("<|channel|>analysis<|message|>", "<|end|><|start|>assistant"),
    reasons=True,
    turn_opens_with_closer=True,
    answer_opener="<|channel|>final<|message|>",
    dropped=(
        "<|channel|>final<|message|>",
        "<|channel|>commentary<|message|>",
        "<|end|>",
        "<|start|>assistant",
    ),
)

# Formats that probing gets wrong, keyed by a text in the template. Kimi's newer templates write a call's id
# in place of its name.
NOT_DERIVED: Final = {"<|channel|>commentary": "harmony", "<|tool_call_argument_begin|>": "kimi"}
# Formats keyed by a text in the template, for one that writes no call or cannot be run with one.
MENTIONED: Final = {
    "<|tool_call|>": "granite",
    "<|tool_list_start|>": "lfm2",
    "functools[": "firefunction",
    "▁calls▁begin": "deepseek",
    "[TOOL_CALLS]": "mistral",
    "<|start_header_id|>ipython": "llama3",
    "<function=": "qwen3_coder",
    "<tool_call>": "hermes",
}
MENTIONED_REASONING: Final = (
    THINK,
    ReasoningFormat("[THINK]", "[/THINK]"),
    ReasoningFormat("<seed:think>", "</seed:think>"),
    ReasoningFormat("", "[BEGIN FINAL RESPONSE]"),
)
MENTIONED_MARKUP: Final = {"[BEGIN FINAL RESPONSE]": "[END FINAL RESPONSE]"}

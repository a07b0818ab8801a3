"""How model families write tool calls and reasoning."""

from dataclasses import dataclass

THINK, END_THINK = "<think>", "</think>"


@dataclass(frozen=True, slots=True, kw_only=True)
class ToolFormat:
    """Calls are JSON objects with a name and arguments, written as:

    opener, before, call, [between, call, ...], after, closer
    """

    opener: str = ""  # If there is none, calls can only begin the answer.
    closer: str = ""
    before: str = ""
    between: str | None = None  # None: each call has an opener and a closer of its own.
    after: str = ""
    arguments_key: str = "arguments"
    id_prefix: str = "call_"  # Nine letters and digits follow. Mistral's templates allow no more.


HERMES = ToolFormat(opener="<tool_call>", closer="</tool_call>", before="\n", after="\n")
MISTRAL = ToolFormat(opener="[TOOL_CALLS]", before="[", between=", ", after="]", id_prefix="")
LLAMA3 = ToolFormat(between="; ", arguments_key="parameters")

_BY_TEMPLATE_TEXT = {"<tool_call>": HERMES, "[TOOL_CALLS]": MISTRAL, "<|start_header_id|>ipython": LLAMA3}


def detect_tool_format(template: str) -> ToolFormat | None:
    """Return the format that a chat template teaches, if it knows tools in one of ours."""
    if "tools" not in template:
        return None
    return next((known for text, known in _BY_TEMPLATE_TEXT.items() if text in template), None)

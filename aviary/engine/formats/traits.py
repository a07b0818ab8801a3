"""What a chat template can be given. A conversation is fitted to this before it is rendered."""

from dataclasses import dataclass
from typing import Literal

AS_CHUNKS = "content"  # As a key for reasoning: it goes in a list of typed chunks.


@dataclass(frozen=True, slots=True, kw_only=True)
class Traits:
    """What a chat template accepts. The defaults are those of one that knows only plain turns."""

    first_system: bool = True
    later_system: bool = False
    tools_variable: str | None = None  # The variable from which it lists tools in the prompt.
    writes_calls: bool = False
    writes_several_calls: bool = False
    writes_results: bool = False
    arguments_as_text: bool = False
    null_beside_calls: bool = False  # A turn with calls must have None for its content.
    ids: Literal["any", "short", "named"] = "any"
    reasoning_key: str | None = None  # Where it looks for a turn's reasoning.
    switch: str | None = None  # The variable that turns reasoning on and off.
    takes_effort: bool = False  # Whether it reads the variable `reasoning_effort`.

"""Converts a single-turn Ollama (Go) template to a `prompt_format`."""

import re
from os.path import commonprefix
from typing import Any

_ACTION = re.compile(r"\{\{(.*?)\}\}", re.DOTALL)
_SYSTEM, _PROMPT, _RESPONSE = "\ue000", "\ue001", "\ue002"  # Private characters, which stand for the texts.


def lists_messages(template: str) -> bool:
    """Return whether the template loops over all messages, as a checkpoint's chat template does."""
    return ".Messages" in template


def as_prompt_format(template: str) -> dict[str, Any] | None:
    """Convert an Ollama Go template to an equivalent `prompt_format`. Return None if it is too complex."""
    exchange = {".Prompt": _PROMPT, ".Response": _RESPONSE, ".Suffix": ""}
    plain, full = (_render(template, exchange | {".System": system}) for system in ("", _SYSTEM))
    if plain is None or full is None:
        return None
    if _RESPONSE not in plain:
        plain, full = plain + _RESPONSE, full + _RESPONSE
    if full == plain:  # Ollama would lose a system message. Here it comes first.
        full = f"{_SYSTEM}\n\n{plain}"
    before = commonprefix([plain, full])  # noqa: RUF071
    after = plain.removeprefix(before)
    if not (full.endswith(after) and re.fullmatch(f"(?s).*{_PROMPT}.*{_RESPONSE}[^{_PROMPT}]*", after)):
        return None
    asked, _, ending = after.partition(_RESPONSE)
    return {
        "system": _as_format(full[len(before) : -len(after)]),
        "user": _as_format(before) + "{system}" + _as_format(asked),
        "assistant": "{instruction}" + _as_format(ending),
        "trailing_assistant": "",
        "system_in_user": True,
        "strip_whitespace": False,
    }


def _as_format(text: str) -> str:
    """Escape a text's braces, and turn the system or prompt marker into `{instruction}`."""
    return re.sub(f"[{_SYSTEM}{_PROMPT}]", "{instruction}", text.replace("{", "{{").replace("}", "}}"))


def _render(template: str, values: dict[str, str]) -> str | None:
    """Render a Go template with the variables `values`. Return None if it uses more than if/else/end."""
    pieces = _ACTION.split(template)
    written, conditions = [], [True]
    for at, piece in enumerate(pieces):
        if at % 2 == 0:
            piece = piece.lstrip() if at and pieces[at - 1].endswith(" -") else piece
            piece = piece.rstrip() if at + 1 < len(pieces) and pieces[at + 1].startswith("- ") else piece
            written.append(piece * all(conditions))
            continue
        match piece.removeprefix("- ").removesuffix(" -").split():
            case [name] if name in values:
                written.append(values[name] * all(conditions))
            case ["if", name] if name in values:
                conditions.append(bool(values[name]))
            case ["else"] if len(conditions) > 1:
                conditions[-1] = not conditions[-1]
            case ["end"] if len(conditions) > 1:
                conditions.pop()
            case _:
                return None
    return "".join(written) if len(conditions) == 1 else None

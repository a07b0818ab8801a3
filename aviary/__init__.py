"""Aviary serves many language models from one OpenAI-compatible endpoint.

The names below, `aviary.sdk`, `aviary.batch`, `aviary.backend` and `aviary.errors` are public. Other modules
are internal.
"""

from importlib import import_module
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from aviary.llm import LLM as LLM

# Each is imported when it is first used, so that the command starts quickly.
_EXPORTS = {
    "aviary.errors": ("AviaryError",),
    "aviary.llm": ("LLM",),
    "aviary.offline.results": ("Output", "Result", "Update"),
    "aviary.sdk": (
        "ChatCompletion",
        "Completion",
        "Model",
        "completions",
        "get_aviary_backend",
        "metadata",
        "models",
        "run",
        "stream",
    ),
}
_HOMES = {name: module for module, names in _EXPORTS.items() for name in names}
__all__ = sorted(_HOMES)


def __getattr__(name: str) -> Any:
    """Import a public name, such as `LLM`, from its module when it is first used."""
    if name not in _HOMES:
        raise AttributeError(f"module 'aviary' has no attribute {name!r}")
    return getattr(import_module(_HOMES[name]), name)


def __dir__() -> list[str]:
    return sorted({*globals(), *_HOMES})

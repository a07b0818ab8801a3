"""Offline jobs on Ray. `generate` is public; docs/batch.md is its manual."""

from typing import Any

__all__ = ["generate"]


def __getattr__(name: str) -> Any:
    """Import `generate` at its first use, since the command must configure Ray before importing it."""
    if name not in __all__:
        raise AttributeError(f"module 'aviary.batch' has no attribute {name!r}")
    from aviary.batch.dataset import generate

    return generate

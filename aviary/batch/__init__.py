"""Offline jobs on Ray. `generate` is public; docs/batch.md is its manual."""

from typing import Any

__all__ = ["generate"]


def __getattr__(name: str) -> Any:
    if name not in __all__:
        raise AttributeError(f"module 'aviary.batch' has no attribute {name!r}")
    from aviary.batch.dataset import generate  # The command makes Ray's settings before Ray is imported.

    return generate

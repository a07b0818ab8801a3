"""Reads a checkpoint's config.json without torch or transformers, so that checks are quick."""

from pathlib import Path
from typing import Any

from aviary.errors import SetupError
from aviary.modeling.families import FAMILIES, Family
from aviary.weights.snapshot import read_json


def read_config(folder: Path) -> dict[str, Any]:
    """Return the language model's settings, with a native family's under Llama's names."""
    given = read_json(folder / "config.json")
    if not isinstance(given, dict):
        raise SetupError(f"{folder / 'config.json'} must hold a JSON object.")
    kind = given.get("model_type", "")
    family = FAMILIES.get(kind, Family())
    given |= (given.get("text_config") or {}) | {"model_type": kind}
    renamed = {
        ours: given[theirs] for theirs, ours in family.renamed.items() if given.get(theirs) is not None
    }
    # Only now: an explicit null switches a default off.
    return {key: value for key, value in {**family.defaults, **given, **renamed}.items() if value is not None}

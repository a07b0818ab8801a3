"""The model ids of adapters on demand, which are BASE:NAME."""

import re

# One folder's name, so it cannot lead out of `lora_source`. `latest` is Ollama's tag for the model itself.
_NAME = re.compile(r"(?!latest$)\w[\w.+=-]{0,127}", re.ASCII)


def split_adapter_id(model: str) -> tuple[str, str]:
    """Return the base model's id and the adapter's name, or two empty texts for an id of another form."""
    base, _, name = model.rpartition(":")
    return (base, name) if base and _NAME.fullmatch(name) else ("", "")


def any_adapter_of(base: str) -> str:
    """Return the entry of a key's `models` that allows all of a model's adapters on demand."""
    return f"{base}:*"

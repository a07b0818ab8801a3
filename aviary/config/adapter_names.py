"""The model ids of on-demand LoRA adapters, which have the form BASE:NAME."""

import re

# One folder's name, so it cannot lead out of `lora_source`. `latest` is Ollama's tag for the model itself.
_NAME = re.compile(r"(?!latest$)\w[\w.+=-]{0,127}", re.ASCII)


def split_adapter_id(model: str) -> tuple[str, str]:
    """Split a LoRA adapter's model id, BASE:NAME, at its last colon. Return ("", "") for any other id.

    NAME must be a plain folder name, and cannot be `latest`.
    """
    base, _, name = model.rpartition(":")
    return (base, name) if base and _NAME.fullmatch(name) else ("", "")


def any_adapter_of(base: str) -> str:
    """Return "BASE:*", which in an API key's `models` allows all of a model's on-demand LoRA adapters."""
    return f"{base}:*"

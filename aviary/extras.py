"""Heavy dependencies that only some models need."""

from importlib.util import find_spec
from typing import Literal

Extra = Literal["audio", "tpu", "vision"]
_MODULES = {"audio": "av", "tpu": "jax", "vision": "PIL"}


def missing_extra(extra: Extra) -> str | None:
    """Return instructions to install an extra, or None if it is installed."""
    if find_spec(_MODULES[extra]):
        return None
    return f"The {extra} extra is not installed on the server. Run: pip install 'aviary-serve[{extra}]'"

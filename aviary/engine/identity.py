"""Tells one set of weights from another. It needs no torch."""

from collections.abc import Sequence
from pathlib import Path

from aviary.config.schema import ModelConfig
from aviary.engine.limits import resolve_dtype
from aviary.weights.snapshot import ADAPTER, fingerprint


def identify_weights(config: ModelConfig, folder: Path, adapters: Sequence[Path]) -> str:
    """Return a string that differs for other weights, adapters or precisions."""
    init = config.engine_config.model_init_kwargs
    named = [
        f"{name}={fingerprint(adapter, ADAPTER)}"
        for name, adapter in zip(config.served_ids[1:], adapters, strict=True)
    ]
    return " ".join(
        [fingerprint(folder), resolve_dtype(config), str(init.quantize), init.kv_cache_dtype, *named]
    )

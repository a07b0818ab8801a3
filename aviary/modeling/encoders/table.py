"""Decides which encoders run on Aviary's kernels, without importing torch."""

from typing import Literal

from aviary.modeling.checkpoint import Checkpoint
from aviary.modeling.spec import ACTIVATIONS, NotNative, read_spec

BERTS = ("bert", "roberta", "xlm-roberta", "camembert")


def native_encoder(checkpoint: Checkpoint) -> Literal["bert", "decoder", None]:
    """Return which native encoder can run the checkpoint, "bert" or "decoder", or None for transformers."""
    config = checkpoint.config
    if config["model_type"] in BERTS:
        has_absolute_positions = config.get("position_embedding_type", "absolute") == "absolute"
        is_plain = has_absolute_positions and not config.get("is_decoder")
        is_supported = is_plain and config.get("hidden_act", "gelu") in ACTIVATIONS
        return "bert" if is_supported and not checkpoint.quantization else None
    # A checkpoint with code of its own has often made its attention bidirectional.
    if "auto_map" in config or not config.get("is_causal", True):
        return None
    try:
        return None if read_spec(checkpoint).is_recurrent else "decoder"
    except NotNative:
        return None

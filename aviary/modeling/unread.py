"""Refuses checkpoints that have tensors which the model never reads.

A tensor that nothing reads may be a scale or a bias, without which the answers would be wrong.
"""

import re
from collections.abc import Iterable

from aviary.errors import SetupError
from aviary.modeling.checkpoint import Checkpoint

_DERIVED = r"(inv_freq|cos_cached|sin_cached|masked_bias|position_ids|causal_mask|\.(attn|attention)\.bias)$"
_FP8_CACHE_SCALES = r"\.(k|v|kv|q|prob)_(scale|zero_point)$"  # The cache is not kept in FP8.
_ACTIVATION_SCALES = (
    r"[._](input_(global_)?scale|(input|output)_zero_point|activation_scale|output_scale|input_scale_ub)$"
)
_OTHER_MODALITIES = (
    r"(^|\.)(vision_\w+|visual|audio_\w+|connector|embed_(vision|audio)|(multi_modal|mm)_projector)\."
)
_OTHER_HEADS = r"(^|\.)(mtp\w*|medusa_head|draft_model|v_head|multiple_choice_head)\."
OTHER_MODALITIES = re.compile(_OTHER_MODALITIES)
_IGNORABLE = re.compile(
    "|".join((_DERIVED, _FP8_CACHE_SCALES, _ACTIVATION_SCALES, _OTHER_MODALITIES, _OTHER_HEADS))
)


def refuse_unread(checkpoint: Checkpoint, names: Iterable[str]) -> None:
    """Raise SetupError if any of `names`, checkpoint tensors that were not loaded, would affect the output.

    Derived buffers, KV and activation scales, other modalities, draft heads and zero biases are allowed.
    """
    config = checkpoint.config
    layers = config.get("num_hidden_layers", 0)
    drafting = max(config.get(key, 0) for key in ("num_nextn_predict_layers", "num_mtp_modules"))
    draft_layers = [f"layers.{layer}." for layer in range(layers, layers + drafting)]

    def matters(name: str) -> bool:
        """Return whether leaving this tensor unread could change the output."""
        if _IGNORABLE.search(name) or any(layer in name for layer in draft_layers):
            return False
        # Quantizers write a bias of zeros for a projection that has none.
        tensors = checkpoint.tensors
        is_bias = name.endswith(".bias") and name in tensors
        return not is_bias or bool(tensors.read(name, tensors.shapes[name]).any())

    if unread := sorted(map(checkpoint.tensors.stored_name, filter(matters, names))):
        more = f" and {len(unread) - 1} more" if len(unread) > 1 else ""
        raise SetupError(
            f"{checkpoint.folder}: the weights have the tensor {unread[0]}{more}, which this model does not "
            "use, so its answers would be wrong. Check that config.json belongs to these weights, and that "
            "it names their quantization."
        )

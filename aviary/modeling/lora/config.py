"""What a PEFT adapter's config says, and whether we can follow it."""

import re
from pathlib import Path
from typing import NamedTuple

from aviary.errors import SetupError
from aviary.weights.snapshot import ADAPTER, read_json

# Each of these options changes more than a plain low-rank update can express.
_UNSUPPORTED = (
    "use_qalora",
    "use_bdlora",
    "lora_bias",
    "trainable_token_indices",
    "target_parameters",
    "layer_replication",
    "alora_invocation_tokens",
    "arrow_config",
)


class AdapterConfig(NamedTuple):
    alpha: float
    alphas: dict[str, float]  # By a pattern for the end of a module's name.
    rank_stabilized: bool

    def scale(self, module: str, rank: int) -> float:
        """Return the factor of a module's LoRA update: alpha over the rank, or over its root for rsLoRA."""
        own = (
            alpha for pattern, alpha in self.alphas.items() if re.fullmatch(rf"(.*\.)?({pattern})", module)
        )
        return float(next(own, self.alpha) / rank ** (0.5 if self.rank_stabilized else 1))


def read_adapter_config(folder: Path) -> AdapterConfig:
    """Read a PEFT adapter's config, and raise SetupError if it needs more than plain LoRA or DoRA."""
    path = folder / ADAPTER.config
    config = read_json(path)
    if config.get("peft_type") != "LORA":
        raise SetupError(
            f"{path}: peft_type is {config.get('peft_type')!r}. Only LORA adapters can be served."
        )
    unsupported = [key for key in _UNSUPPORTED if config.get(key)]
    tables = ("embed_tokens", "embeddings", "embed_in", "wte", "lm_head", "embed_out")
    unsupported += [
        f"modules_to_save of {name}"
        for name in config.get("modules_to_save") or ()
        if not name.endswith(tables)
    ]
    unsupported += ["bias"] * (config.get("bias", "none") != "none")
    # These initialisations subtract from the base model's weights.
    if str(config.get("init_lora_weights")).startswith(("pissa", "olora", "corda", "loftq", "lora_ga")):
        unsupported.append("init_lora_weights")
    if unsupported:
        raise SetupError(
            f"{path}: {unsupported[0]} is not supported. "
            "Merge the adapter into its model, and serve the result."
        )
    return AdapterConfig(
        config.get("lora_alpha", 8), config.get("alpha_pattern") or {}, bool(config.get("use_rslora"))
    )

"""Loads a checkpoint with transformers."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import torch
from transformers import AutoConfig, AutoModelForCausalLM, AutoModelForSeq2SeqLM

from aviary.errors import SetupError
from aviary.modeling.checkpoint import Checkpoint
from aviary.modeling.pretrained.matrices import KernelWeight
from aviary.modeling.unread import refuse_unread


@contextmanager
def explaining(failure: str) -> Iterator[None]:
    """Turn any exception into a SetupError whose message begins with `failure`."""
    try:
        yield
    except Exception as error:  # A checkpoint's own code may raise anything.
        cause = str(error).strip().partition("\n")[0]
        raise SetupError(f"{failure}: {cause}") from None


def _is_encoder_decoder(folder: Path, *, trust_remote_code: bool) -> bool:
    """Return whether transformers' config for a checkpoint is that of an encoder-decoder."""
    with explaining(f"{folder}: transformers cannot load it"):
        config = AutoConfig.from_pretrained(
            folder, trust_remote_code=trust_remote_code, local_files_only=True
        )
    return bool(config.is_encoder_decoder)


def load_pretrained(
    auto: Any,
    folder: Path,
    dtype: str,
    *,
    trust_remote_code: bool,
    unused: tuple[str, ...] = (),
    **options: Any,
) -> Any:
    """Load a model with the Auto class `auto`, and refuse missing or unexpected tensors.

    transformers would fill missing tensors at random. Names that begin with one of `unused` are exempt.
    """
    with explaining(f"{folder}: transformers cannot load it"):
        model, report = auto.from_pretrained(
            folder,
            dtype=dtype,
            trust_remote_code=trust_remote_code,
            local_files_only=True,
            output_loading_info=True,
            **options,
        )
    if missing := sorted(name for name in report["missing_keys"] if not name.startswith(unused)):
        raise SetupError(f"{folder}: the weights have no tensor {missing[0]}.")
    extra = (name for name in report["unexpected_keys"] if not name.startswith(unused))
    refuse_unread(Checkpoint(folder), extra)
    return model.requires_grad_(False)


def load_generator(folder: Path, dtype: str, device: str, *, has_own_code: bool, ranks: int = 1) -> Any:
    """Load a causal or seq2seq model. With several ranks, shard it by the model's own tp_plan."""
    auto = (
        AutoModelForSeq2SeqLM
        if _is_encoder_decoder(folder, trust_remote_code=has_own_code)
        else AutoModelForCausalLM
    )
    options: dict[str, Any] = {} if device == "cpu" else {"device_map": device}
    if ranks > 1:
        options = {"distributed_config": {"tp_size": ranks, "tp_plan": "auto"}}
    if device != "cpu":
        torch.backends.cuda.enable_cudnn_sdp(False)  # It makes a new plan for each length, at every step.
    return load_pretrained(auto, folder, dtype, trust_remote_code=has_own_code, **options)


def probe_tolerance(model: Any) -> float:
    """Return the share of the logits' spread by which two right ways to run a model may differ."""
    is_on_kernels = any(isinstance(weight, KernelWeight) for weight in model.parameters())
    return 0.05 if is_on_kernels or model.dtype != torch.float32 else 1e-3


def count_progress(model: Any) -> Callable[[], int]:
    """Hook the model, and return a function whose count grows while a forward pass runs."""
    count = 0

    def advance(*_: object) -> None:
        """Count one module's forward call."""
        nonlocal count
        count += 1

    for module in model.modules():
        if any(isinstance(child, torch.nn.Linear) for child in module.children()):
            module.register_forward_hook(advance)
    return lambda: count

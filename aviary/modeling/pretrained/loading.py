"""Loads a checkpoint with transformers."""

from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from transformers import AutoConfig

from aviary.errors import SetupError
from aviary.modeling.checkpoint import Checkpoint
from aviary.modeling.unread import refuse_unread


@contextmanager
def explaining(failure: str) -> Iterator[None]:
    try:
        yield
    except Exception as error:  # A checkpoint's own code may raise anything.
        cause = str(error).strip().partition("\n")[0]
        raise SetupError(f"{failure}: {cause}") from None


def is_encoder_decoder(folder: Path, *, trust_remote_code: bool) -> bool:
    with explaining(f"{folder}: transformers cannot load it"):
        config = AutoConfig.from_pretrained(
            folder, trust_remote_code=trust_remote_code, local_files_only=True
        )
    return bool(config.is_encoder_decoder)


def load_pretrained(
    auto: Any, folder: Path, dtype: str, *, trust_remote_code: bool, unused: tuple[str, ...] = ()
) -> Any:
    """transformers would fill missing tensors at random. Those that begin with `unused` do not matter."""
    with explaining(f"{folder}: transformers cannot load it"):
        model, report = auto.from_pretrained(
            folder,
            dtype=dtype,
            trust_remote_code=trust_remote_code,
            local_files_only=True,
            output_loading_info=True,
        )
    if missing := sorted(name for name in report["missing_keys"] if not name.startswith(unused)):
        raise SetupError(f"{folder}: the weights have no tensor {missing[0]}.")
    extra = (name for name in report["unexpected_keys"] if not name.startswith(unused))
    refuse_unread(Checkpoint(folder), extra)
    return model.requires_grad_(False)

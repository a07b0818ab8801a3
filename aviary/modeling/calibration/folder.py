"""Writes a quantized checkpoint, in the compressed-tensors format."""

import json
import secrets
import shutil
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from pathlib import Path

import torch
from huggingface_hub import save_torch_state_dict
from safetensors import SafetensorError
from torch.nn.functional import pad

from aviary.errors import SetupError
from aviary.kernels.quantize import GROUP, Grouped
from aviary.modeling.checkpoint import Checkpoint
from aviary.weights.snapshot import MODEL, metadata_names

Fields = dict[str, torch.Tensor]  # The tensors that replace one module's weight.


@contextmanager
def creating(output: Path) -> Iterator[Path]:
    """Yield a temporary folder, which is renamed to `output` if the block succeeds, and else deleted.

    Raise SetupError if `output` exists and is not an empty folder.
    """
    partial = output.parent / f".{secrets.token_hex(8)}.partial"
    try:
        with writing(output):
            if output.exists() and not (output.is_dir() and not any(output.iterdir())):
                raise SetupError(f"{output} exists already. Give --output a new or empty folder.")
            partial.mkdir(parents=True)
        yield partial
        with writing(output):
            partial.rename(output)
    finally:
        shutil.rmtree(partial, ignore_errors=True)


@contextmanager
def writing(output: Path) -> Iterator[None]:
    """Turn a failure to write into a SetupError that names `output`."""
    try:
        yield
    except (OSError, SafetensorError) as error:
        raise SetupError(f"{output} cannot be written: {error}") from None


def pack(weight: Grouped, dtype: torch.dtype) -> Fields:
    """Return the compressed-tensors fields that store a 4-bit weight."""
    return {
        "weight_packed": _words(weight.codes),
        "weight_scale": weight.steps.to(dtype),
        "weight_zero_point": _words(weight.zeros.T.byte()).T.contiguous(),
        "weight_shape": torch.tensor(weight.shape),
    }


def _words(codes: torch.Tensor) -> torch.Tensor:
    """Pack each row's 4-bit codes into int32 words, eight to a word, with zero padding."""
    codes = pad(codes, (0, -codes.shape[1] % 8))
    return (codes[:, ::2] | codes[:, 1::2] << 4).contiguous().view(torch.int32)


def save(source: Checkpoint, packed: Mapping[str, Fields], folder: Path) -> None:
    """Write `source` into `folder` as a compressed-tensors checkpoint, in asymmetric grouped int4.

    The modules in `packed` get those tensors in place of their weights. The other tensors and the small files
    are copied, and config.json gains the `quantization_config`.
    """
    tensors = {f"{module}.{field}": own for module, fields in packed.items() for field, own in fields.items()}
    plain = {"lm_head"}  # Always listed, since a tied head has no tensor to be found by.
    for name, shape in source.tensors.shapes.items():
        if (module := name.removesuffix(".weight")) not in packed:
            tensors[name] = source.tensors.read(name, shape)
            plain |= {module} if len(shape) == 2 else set()
    save_torch_state_dict(tensors, folder)

    paths = (*source.folder.glob("*"), *source.folder.glob("*/*"))
    names = (path.relative_to(source.folder).as_posix() for path in paths if path.is_file())
    for name in metadata_names(names, MODEL):
        if name not in MODEL.weights:
            (folder / name).parent.mkdir(exist_ok=True)
            shutil.copyfile(source.folder / name, folder / name)
    weights = {"type": "int", "num_bits": 4, "strategy": "group", "group_size": GROUP, "symmetric": False}
    config = json.loads((folder / MODEL.config).read_bytes())
    config["quantization_config"] = {
        "quant_method": "compressed-tensors",
        "format": "pack-quantized",
        "quantization_status": "compressed",
        "config_groups": {"group_0": {"targets": ["Linear"], "weights": weights}},
        "ignore": sorted(plain),
    }
    (folder / MODEL.config).write_text(json.dumps(config, indent=2))

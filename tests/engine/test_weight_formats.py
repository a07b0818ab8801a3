"""FP8, MXFP4, NVFP4 and compressed-tensors checkpoints, against the weights that they stand for."""

import pytest
import torch
from safetensors.torch import load_file, save_file

from aviary.errors import SetupError
from aviary.kernels.native import NativeKernels
from aviary.kernels.reference.kernels import ReferenceKernels
from tests.support.adapters import make_adapter, peft_logits
from tests.support.compressed import FORMATS, make_format
from tests.support.engines import KERNELS, NATIVE, all_logits, footprint_of, make_engine, reference_logits
from tests.support.families import TOKENS, edit_config, take_every_choice
from tests.support.rounding import ByteReference


@pytest.mark.parametrize("name", FORMATS)
def test_a_format_loses_nothing_beyond_rounding(tmp_path, name):
    quantized, restored = make_format(tmp_path, name)
    exact = all_logits(quantized, ReferenceKernels(torch.float32), TOKENS)
    torch.testing.assert_close(exact, reference_logits(restored, TOKENS), atol=2e-4, rtol=0)
    assert footprint_of(quantized).weight_format == FORMATS[name][0]
    exact = all_logits(take_every_choice(restored), ReferenceKernels(torch.float32), TOKENS)
    with_bytes = all_logits(take_every_choice(quantized), ByteReference(torch.float32), TOKENS)
    for isa in KERNELS:
        logits = all_logits(quantized, native := NativeKernels(isa, 1), TOKENS)
        assert torch.equal(logits, all_logits(quantized, NativeKernels(isa, 2), TOKENS, chunk=2))
        plain = all_logits(restored, NativeKernels(isa, 1), TOKENS)
        rounding_loss = (with_bytes - exact).abs().mean() * native.rounds_inputs
        assert (logits - exact).abs().mean() < 1.2 * (plain - exact).abs().mean().hypot(rounding_loss)


@pytest.mark.parametrize("name", ["FP8_BLOCK", "W8A8", "W4A16_ASYM", "MXFP4A16", "modelopt-mixed"])
def test_weights_take_about_their_stored_size_as_check_says(tmp_path, name):
    quantized, _ = make_format(tmp_path, name)
    tensors = load_file(quantized / "model.safetensors").items()
    stored = sum(each.nbytes if "layers" in name else 2 * each.numel() for name, each in tensors)
    kernels = NativeKernels(NATIVE[0], 1, compacts=False)
    all_logits(quantized, kernels, TOKENS)
    assert kernels.weight_bytes == pytest.approx(stored, rel=0.05)
    assert footprint_of(quantized).worker_bytes[0] == pytest.approx(stored, rel=0.05)


def test_an_adapter_runs_on_fp8(tmp_path):
    quantized, restored = make_format(tmp_path, "FP8_DYNAMIC")
    adapter = make_adapter(tmp_path / "adapter", restored, use_dora=True)
    logits = all_logits(quantized, ReferenceKernels(torch.float32), TOKENS, adapters=[adapter], adapter=0)
    torch.testing.assert_close(logits, peft_logits(restored, adapter, TOKENS), atol=2e-4, rtol=0)


def test_codes_without_their_scales_are_refused(tmp_path):
    quantized, _ = make_format(tmp_path, "fp8-qwen")
    with pytest.raises(SetupError, match="quantized already"):
        footprint_of(quantized, init={"quantize": "int4"})
    tensors = load_file(path := quantized / "model.safetensors")
    save_file({name: each for name, each in tensors.items() if "o_proj.weight_scale" not in name}, path)
    with pytest.raises(SetupError, match=r"o_proj.weight is stored as torch.float8_e4m3fn, with no scales"):
        make_engine(quantized)
    with pytest.raises(SetupError, match="with no scales"):
        make_engine(edit_config(quantized, without=["quantization_config"]))

"""Weights that are read from the file of an earlier start."""

import os
import shutil

import pytest
import torch
from safetensors.torch import load_file

from aviary.config.schema import ModelInit
from aviary.kernels.batch import Chunk, make_batch
from aviary.kernels.interface import BatchLimits
from aviary.kernels.native import NativeKernels
from aviary.modeling import packed
from aviary.modeling.decoder import Decoder
from aviary.weights import packed_files
from tests.support.adapters import make_adapter
from tests.support.compressed import make_format
from tests.support.engines import NATIVE
from tests.support.families import VARIANTS
from tests.support.prequantized import make_prequantized


@pytest.fixture(autouse=True)
def cache(monkeypatch, tmp_path):
    monkeypatch.setenv("AVIARY_CACHE", str(tmp_path / "cache"))
    monkeypatch.setenv("AVIARY_PACKED_GB", "1")
    monkeypatch.setattr(packed, "MIN_CACHED_BYTES", 0)


def load(folder, *, is_mapped=True, adapters=(), **init):
    """Return whether it was packed anew, the size, and some logits."""
    weights = packed.PackedWeights("org/owl", is_mapped=is_mapped)
    decoder = Decoder(
        folder, NativeKernels(NATIVE[0], 1), ModelInit(**init), adapters=adapters, packed=weights
    )
    if weights.writing:
        weights.writing.join()
    decoder.allocate(2, BatchLimits(16, 16, 32))
    logits = decoder.forward(make_batch([Chunk(range(20, 29), 0, [0], 9)]))
    return bool(weights.writing), decoder.weight_bytes, logits.clone()


def assert_is_kept(folder, **settings):
    (is_new, size, logits), (is_new_again, size_again, logits_again) = (
        load(folder, **settings),
        load(folder, **settings),
    )
    assert (is_new, is_new_again, size_again) == (True, False, size) and torch.equal(logits_again, logits)


@pytest.mark.parametrize("name", VARIANTS)
def test_each_family_gives_the_same_logits_from_the_file(variant, name):
    assert_is_kept(variant(name))


def test_each_precision_has_its_own_file_and_a_copy_is_as_good_as_a_mapping(tiny):
    for quantize in (None, "int8", "int4"):
        assert_is_kept(tiny, is_mapped=False, quantize=quantize)
    assert [packed_files.name_of(each.path) for each in packed_files.oldest_first()] == ["org-owl"] * 3


def test_new_weights_in_the_same_folder_are_packed_anew(tiny, other_tiny, tmp_path):
    load(folder := shutil.copytree(tiny, tmp_path / "own"))
    shutil.copy(other_tiny / "model.safetensors", folder)
    assert torch.equal(load(folder)[2], load(other_tiny)[2])


@pytest.mark.parametrize("kept", [0, 10, 0.5, -1])
def test_a_file_that_is_cut_short_is_made_anew(tiny, kept):
    _, _, logits = load(tiny)
    [(_, _, path)] = packed_files.oldest_first()
    os.truncate(path, int(kept * path.stat().st_size) if kept == 0.5 else kept % path.stat().st_size)
    is_new, _, again = load(tiny)
    assert is_new and torch.equal(again, logits)


def test_the_folder_keeps_to_its_limit(tiny, other_tiny, monkeypatch):
    load(tiny)
    [(_, _, first)] = packed_files.oldest_first()
    monkeypatch.setenv("AVIARY_PACKED_GB", str(1.5 * first.stat().st_size / 1e9))
    load(other_tiny)
    assert len(packed_files.oldest_first()) == 1 and not first.exists()


def test_quantized_checkpoints_and_adapters_are_kept_too(tiny, tmp_path):
    assert_is_kept(make_format(tmp_path / "fp8", "FP8_BLOCK")[0])
    assert_is_kept(make_prequantized(tmp_path / "gptq", method="gptq", act_order=True)[0])
    adapter = make_adapter(tmp_path / "adapter", tiny, use_dora=True, modules_to_save=["lm_head"])
    assert_is_kept(tiny, adapters=[adapter])


def test_the_file_is_safetensors_and_its_tensors_are_aligned(tiny):
    load(tiny)
    [entry] = packed_files.oldest_first()
    tensors = [tensor for name, tensor in load_file(entry.path).items() if name.isdecimal()]
    assert {tensor.data_ptr() % 256 for tensor in tensors} == {0}

"""What a model meets on a GPU before its first request, as far as a CPU can show it."""

import json

import pytest
import torch
from typer.testing import CliRunner

from aviary.cli.main import app
from aviary.engine import kv_budget, loading
from aviary.kernels.blocks import Blocks
from aviary.kernels.reference.kernels import ReferenceKernels
from aviary.modeling.formats import scaled
from aviary.modeling.vision.pictures import MAX_PIXELS, Picture
from aviary.modeling.vision.tower import Tower
from tests.support.compressed import make_format
from tests.support.engines import all_logits, make_engine, model_file
from tests.support.seeing import make_seeing


@pytest.mark.parametrize(("quantize", "share"), [("fp8", 0.5), ("int8", 0.5), ("int4", 0.3)])
def test_each_way_to_quantize_passes_the_check_for_a_gpu(tiny, quantize, share):
    def size(**init):
        file = json.dumps(model_file(tiny, init=init, scaling={"num_gpus_per_worker": 1}, runner="torch"))
        result = CliRunner().invoke(app, ["check", "--json", "--model", file], catch_exceptions=False)
        return json.loads(result.stdout)["models"]["tiny"]["worker_bytes"][0]

    assert size(quantize=quantize) / size() == pytest.approx(share, abs=0.05)


def test_the_largest_image_and_logprobs_get_their_memory_before_the_cache_does(tmp_path, monkeypatch):
    make_seeing(tmp_path, "qwen3_vl")
    pixels, encode = [], Tower.encode

    def note_size(tower, content):
        pixels.append(Picture(content).pixels)
        return encode(tower, content)

    monkeypatch.setattr(Tower, "encode", note_size)
    monkeypatch.setattr(kv_budget, "available_memory", lambda: 40_000_000)
    monkeypatch.setattr(kv_budget, "_read_claim", lambda _: 0)
    whole = make_engine(tmp_path).limits.kv_tokens  # In a quarter of that memory.
    monkeypatch.setattr(loading, "peak_bytes", lambda work, _: work() or 2_500_000)
    assert make_engine(tmp_path).limits.kv_tokens == pytest.approx(whole / 2, abs=16)
    assert pixels == [pytest.approx(MAX_PIXELS, rel=0.001)]


@pytest.mark.parametrize("name", ["mxfp4", "modelopt-nvfp4", "modelopt-mixed"])
def test_quantized_checkpoints_are_unpacked_on_the_device(tmp_path, name, monkeypatch):
    """Like a GPU's tensor, one on the meta device cannot be combined with a CPU's."""
    read, devices = scaled.read_scaled, set()

    def read_twice(*arguments):
        weight, _ = read(*arguments[:-1], "meta")
        devices.update(
            part.device.type
            for part in (weight if isinstance(weight, Blocks) else [weight])
            if torch.is_tensor(part)
        )
        return read(*arguments)

    monkeypatch.setattr(scaled, "read_scaled", read_twice)
    all_logits(make_format(tmp_path, name).quantized, ReferenceKernels(torch.float32), [3])
    assert devices == {"meta"}

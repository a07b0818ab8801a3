"""Every family, quantized weights and adapters on two ranks, over gloo and without Ray."""

import pickle
import subprocess
import sys
from pathlib import Path

import pytest
import torch

from aviary.kernels.native import NativeKernels
from aviary.kernels.reference.kernels import ReferenceKernels
from aviary.modeling.group import RankGroup
from aviary.modeling.sharding import Place
from tests.support.adapters import make_adapter, peft_logits
from tests.support.compressed import make_format
from tests.support.engines import KERNELS, QUANTIZED, all_logits, reference_logits
from tests.support.families import RECENT, TOKENS, VARIANTS
from tests.support.paths import ROOT
from tests.support.prequantized import make_prequantized
from tests.support.rounding import assert_rounds_like, reference_for

ADAPTED = dict.fromkeys(["llama-biases", "gpt_neox", "phi3", "qwen3_5", "gemma4_shared"], "all-linear")
ADAPTED["deepseek_v3"] = ["q_a_proj", "q_b_proj", "kv_a_proj_with_mqa", "o_proj"]
SCALED = ["fp8-deepseek", "modelopt-mixed", "W4A16_ASYM", "mxfp4"]
FORMATS = {"awq": {"method": "awq"}, "gptq-act-order": {"method": "gptq", "act_order": True}}


def compute_on_this_rank(folder, rank):
    group, results = RankGroup(Place(rank, 2, 1), torch.distributed.FileStore(str(folder / "store"), 2)), {}
    for case, (model, name, options) in pickle.loads((folder / "cases").read_bytes()).items():
        kernels = ReferenceKernels(torch.float32) if name == "torch" else NativeKernels(name, 1)
        kernels = reference_for(kernels) if case[-1] == "reference" else kernels
        results[case] = all_logits(model, kernels, group=group, **{"tokens": TOKENS} | options)
    torch.save(results, folder / f"results-{rank}")


@pytest.fixture(scope="module")
def extras(tmp_path_factory, variant):
    adapters = {
        name: make_adapter(tmp_path_factory.mktemp("adapter"), variant(name), target_modules=ADAPTED[name])
        for name in ADAPTED
    }
    adapters |= {name: make_format(tmp_path_factory.mktemp(name), name) for name in SCALED}
    return adapters | {
        name: make_prequantized(tmp_path_factory.mktemp(name), **how) for name, how in FORMATS.items()
    }


@pytest.fixture(scope="module")
def results(tmp_path_factory, tiny, variant, extras):
    cases = {name: (variant(name), "torch", {}) for name in VARIANTS}
    for name in ADAPTED:
        cases["adapted", name] = (variant(name), "torch", {"adapters": [extras[name]], "adapter": 0})
    cases |= {name: (extras[name].quantized, "torch", {}) for name in (*FORMATS, *SCALED)}
    for name in RECENT:
        cases |= {
            ("native", name, chunk): (variant(name), KERNELS[0], {"chunk": chunk}) for chunk in (None, 9)
        }
    for precision, init in QUANTIZED.items():
        cases |= {(precision, name): (tiny, name, init) for name in KERNELS}
        cases |= {(precision, name, "reference"): (tiny, name, init) for name in KERNELS}
        cases |= {(precision, name, "chunked"): (tiny, name, init | {"chunk": 7}) for name in KERNELS}
    folder = tmp_path_factory.mktemp("ranks")
    (folder / "cases").write_bytes(pickle.dumps(cases))
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("GLOO_SOCKET_IFNAME", "lo0" if sys.platform == "darwin" else "lo")
        patch.setenv("OMP_NUM_THREADS", "1")
        command = [sys.executable, "-m", "tests.engine.test_ranks", str(folder)]
        ranks = [subprocess.Popen([*command, rank], cwd=ROOT) for rank in "01"]
    try:
        assert ranks[0].wait(300) == 0
    finally:
        for rank in ranks:
            rank.kill()
    return torch.load(folder / "results-0")


@pytest.mark.parametrize("name", VARIANTS)
def test_each_family_matches_transformers(results, variant, name):
    torch.testing.assert_close(results[name], reference_logits(variant(name), TOKENS), atol=2e-4, rtol=0)


@pytest.mark.parametrize("name", RECENT)
def test_native_logits_ignore_chunking(results, name):
    assert torch.equal(results["native", name, None], results["native", name, 9])


@pytest.mark.parametrize("name", ADAPTED)
def test_an_adapter_matches_peft(results, variant, extras, name):
    expected = peft_logits(variant(name), extras[name], TOKENS)
    torch.testing.assert_close(results["adapted", name], expected, atol=2e-4, rtol=0)


@pytest.mark.parametrize("name", [*FORMATS, *SCALED])
def test_a_quantized_checkpoint_may_be_cut_within_its_groups(results, extras, name):
    torch.testing.assert_close(
        results[name], reference_logits(extras[name].restored, TOKENS), atol=2e-4, rtol=0
    )


@pytest.mark.parametrize("precision", QUANTIZED)
@pytest.mark.parametrize("name", KERNELS)
def test_native_kernels_match_the_torch_reference_and_ignore_chunking(results, tiny, precision, name):
    logits, expected = results[precision, name], results[precision, name, "reference"]
    has_bytes = NativeKernels(name, 1).rounds_inputs and "quantize" in QUANTIZED[precision]
    assert_rounds_like(logits, expected, reference_logits(tiny, TOKENS), has_byte_inputs=has_bytes)
    assert torch.equal(results[precision, name], results[precision, name, "chunked"])


if __name__ == "__main__":
    compute_on_this_rank(Path(sys.argv[1]), int(sys.argv[2]))

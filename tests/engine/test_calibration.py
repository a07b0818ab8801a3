"""`aviary quantize`."""

import shutil
from pathlib import Path

import pytest
import torch
from safetensors.torch import load_file
from transformers import AutoModelForCausalLM
from typer.testing import CliRunner

from aviary.cli.main import app
from aviary.cli.quantize import quantize_model
from aviary.errors import SetupError
from aviary.kernels.native import NativeKernels
from aviary.kernels.quantize import quantize
from aviary.kernels.reference.kernels import ReferenceKernels
from aviary.modeling.calibration import source
from aviary.modeling.calibration.gptq import Hessian, round_with_feedback
from tests.support.checkpoints import make_tiny
from tests.support.engines import NATIVE, all_logits, footprint_of, tokenizer_of
from tests.support.families import VARIANTS, edit_config
from tests.support.paths import ROOT
from tests.support.seeing import make_seeing

TOKENS = 2048
PROSE = (ROOT / "LICENSE").read_text()


@pytest.fixture(autouse=True)
def own_settings(monkeypatch):
    """The command sets up its process, which here is pytest's."""
    monkeypatch.setattr("aviary.cli.quantize.prepare_process", lambda: None)


@pytest.fixture
def text(tmp_path):
    (path := tmp_path / "text.txt").write_text(PROSE[:8000])
    return path


def quantized(folder, text, name="out", tokens=TOKENS):
    quantize_model(str(folder), text, output := text.parent / name, tokens)
    return output


def logits_of(folder, **init):
    unseen = list(tokenizer_of(folder).encode(PROSE[9000:])[:200])
    return all_logits(folder, NativeKernels(NATIVE[0], 1), unseen, **init)


def test_feedback_lessens_the_error_of_the_outputs_even_with_dead_inputs_and_empty_rows():
    torch.manual_seed(0)
    inputs, weight = (
        torch.randn(2000, 320) @ (torch.randn(320, 320) * torch.rand(320, 1) ** 4),
        torch.randn(24, 320),
    )
    inputs[:, 7], weight[3] = 0, 0
    restored = round_with_feedback(weight, Hessian.of(inputs.T @ inputs), torch.bfloat16).restore()
    ours, plain = ((inputs @ (each - weight).T).norm() for each in (restored, quantize(weight, 4).restore()))
    assert ours < 0.7 * plain
    assert not restored[3].any()


@pytest.mark.parametrize(
    "name",
    [
        "llama-tied",
        "llama-biases",
        "qwen3",
        "gemma3",
        "gemma4_shared",
        "phi3",
        "gpt_neox",
        "qwen3_5",
        "nemotron_h",
    ],
)
def test_it_is_nearer_to_the_original_than_int4_at_load(tmp_path, text, name):
    plain = make_tiny(tmp_path / "plain", **VARIANTS[name] | {"intermediate_size": 192})
    output, exact = quantized(plain, text), logits_of(plain)
    assert footprint_of(output).weight_format == "compressed-tensors"
    assert (logits_of(output) - exact).norm() < (logits_of(plain, quantize="int4") - exact).norm()


def test_transformers_reads_the_same_weights(tiny, text):
    """Its down projections have 200 inputs, and so stay plain."""
    output, tokens = quantized(tiny, text), list(range(10, 60))
    stored = load_file(output / "model.safetensors")
    assert {name.split(".")[-2] for name in stored if name.endswith("_proj.weight")} == {"down_proj"}
    theirs = AutoModelForCausalLM.from_pretrained(output, dtype=torch.float32)(torch.tensor([tokens])).logits[
        0
    ]
    torch.testing.assert_close(
        all_logits(output, ReferenceKernels(torch.float32), tokens), theirs, atol=2e-4, rtol=0
    )


@pytest.mark.parametrize("name", ["gemma3", "mistral3", "qwen3_5", "qwen3_vl", "idefics3"])
def test_a_model_that_sees_keeps_its_tower_and_its_processor(tmp_path, text, name):
    make_seeing(plain := tmp_path / "plain", name)
    output = quantized(plain, text)
    assert {path.name for path in output.iterdir()} == {path.name for path in plain.iterdir()}
    before, after = (load_file(each / "model.safetensors") for each in (plain, output))
    assert before.keys() - after.keys()
    assert all(torch.equal(after[name], own) for name, own in before.items() if "vis" in name)
    assert (logits_of(output) - (exact := logits_of(plain))).norm() < 0.6 * exact.norm()


def test_the_command_takes_shards_and_a_text_as_windows_saves_it(tmp_path, text):
    plain = make_tiny(tmp_path / "plain", shard_size="200KB")
    clean = quantized(plain, text)
    text.write_text(text.read_text(), encoding="utf-16", newline="\r\n")
    (output := tmp_path / "empty").mkdir()
    flags = {"--model": plain, "--text": text, "--output": output, "--tokens": TOKENS}
    result = CliRunner().invoke(app, ["quantize", *(f"{flag}={value}" for flag, value in flags.items())])
    assert (result.exit_code, result.stdout) == (0, f"Saved 0 MB in {output}\n")
    assert (output / "model.safetensors").read_bytes() == (clean / "model.safetensors").read_bytes()
    assert not list(output.glob("*.index.json"))


def test_a_refusal_names_its_cause_and_leaves_nothing(tiny, variant, text, tmp_path, monkeypatch):
    done = quantized(tiny, text, "done")
    foreign = edit_config(shutil.copytree(tiny, tmp_path / "foreign"), model_type="olmo2")
    before = sorted(tmp_path.rglob("*"))
    for words, arguments in {
        "exists already": (tiny, text, "done"),
        "cannot be written": (tiny, text, "text.txt/out"),
        "quantized already": (done, text),
        "mixtures of experts": (variant("mixtral"), text),
        "GPT-2": (variant("gpt2"), text),
        "native families": (foreign, text),
        "longer text": (tiny, text, "out", 16384),
        "No such file": (tiny, tmp_path / "absent.txt"),
    }.items():
        with pytest.raises(SetupError, match=words):
            quantized(*arguments)
    monkeypatch.setattr(
        "aviary.modeling.calibration.folder.save", lambda *_: Path("/dev/full").write_text("weights")
    )
    with pytest.raises(SetupError, match=r"cannot be written: .*No space left"):
        quantized(tiny, text)
    monkeypatch.setattr(source, "available_memory", lambda: 1_000_000)
    with pytest.raises(SetupError, match="Lower --tokens"):
        quantized(tiny, text)
    assert sorted(tmp_path.rglob("*")) == before

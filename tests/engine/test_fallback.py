"""Models that run on transformers."""

import shutil
import subprocess
import sys
from dataclasses import replace
from functools import cache

import pytest

from aviary.errors import SetupError
from aviary.modeling.pretrained.fallback import FallbackModel
from tests.support.checkpoints import make_tiny
from tests.support.engines import (
    footprint_of,
    job,
    make_engine,
    reference_greedy,
    reference_logits,
    run,
)
from tests.support.families import TOKENS, edit_config

_BARE = dict.fromkeys(("num_key_value_heads", "intermediate_size"), ...)
_T5 = {
    "d_kv": 16,
    "d_ff": 64,
    "num_decoder_layers": 2,
    "initializer_factor": 2.0,
    "max_position_embeddings": ...,
}
_BART = {"decoder_layers": 2, "decoder_attention_heads": 6, "encoder_ffn_dim": 64, "decoder_ffn_dim": 64}
# Each one's settings, and whether its sequences share a forward pass.
MODELS = {
    "falcon": (_BARE, True),
    "gptj": (_BARE | {"rotary_dim": 8}, True),
    "bloom": (_BARE | {"max_position_embeddings": ...}, True),
    "mpt": (_BARE | {"max_position_embeddings": ...}, True),
    "starcoder2": ({"sliding_window": 12}, True),
    "t5": (_BARE | _T5, True),
    "bart": (_BARE | _BART | {"init_std": 0.2, "forced_eos_token_id": None}, False),
    "mamba": (_BARE | {"num_attention_heads": ...}, False),
    "lfm2": ({"layer_types": ["conv", "full_attention", "conv"]}, False),
    "openai-gpt": (_BARE, False),
}
PROMPTS = [TOKENS[:5], TOKENS[5:45], TOKENS[45:46], TOKENS[5:45]]


@pytest.fixture(scope="module")
def checkpoint(tmp_path_factory):
    return cache(lambda name: make_tiny(tmp_path_factory.mktemp(name), model_type=name, **MODELS[name][0]))


@pytest.mark.parametrize("name", MODELS)
def test_requests_join_and_leave_a_batch_and_match_transformers(checkpoint, monkeypatch, name):
    folder, sizes, step = checkpoint(name), [], FallbackModel.step
    engine = make_engine(folder, policy={"max_batch_prefill_tokens": 16})
    monkeypatch.setattr(
        FallbackModel, "step", lambda self, *given: sizes.append(len(given[0])) or step(self, *given)
    )
    lengths = [20, 8, 13, 5]
    outputs = run(
        engine, *(job(prompt, count, temperature=0) for prompt, count in zip(PROMPTS, lengths, strict=True))
    )
    for prompt, count, output in zip(PROMPTS, lengths, outputs, strict=True):
        assert output.tokens == reference_greedy(folder, prompt, count)
    assert (engine.kernels, max(sizes) > 1) == ("transformers", MODELS[name][1])


@pytest.mark.parametrize("name", ["gptj", "t5", "mamba"])
def test_a_sequence_survives_preemption_and_continues_on_another_engine(checkpoint, name):
    jobs = [job(prompt, 24, seed=3, temperature=2) for prompt in PROMPTS]
    expected = [output.tokens for output in run(make_engine(checkpoint(name)), *jobs)]
    cramped = make_engine(checkpoint(name), policy={"max_batch_total_tokens": 80, "max_total_tokens": 80})
    assert [output.tokens for output in run(cramped, *jobs)] == expected
    assert cramped.load().preemptions
    assert run(cramped, replace(jobs[1], generated=tuple(expected[1][:9])))[0].tokens == expected[1][9:]


@pytest.mark.parametrize("name", ["bloom", "mamba"])
def test_prompts_are_scored(checkpoint, name):
    engine = make_engine(checkpoint(name), policy={"max_batch_prefill_tokens": 16})
    [output] = run(engine, job(TOKENS[:40], 0, logprobs=0, prompt_logprobs=0))
    logprobs = reference_logits(checkpoint(name), TOKENS[:40]).log_softmax(1)
    expected = [float(logprobs[at, token]) for at, token in enumerate(TOKENS[1:40])]
    assert [entry.logprob for entry in output.prompt_logprobs[1:]] == pytest.approx(expected, abs=1e-4)


def test_the_path_and_what_it_lacks_are_known_from_the_config_alone(checkpoint, tiny, tmp_path):
    assert (footprint_of(tiny).path, footprint_of(tiny).lacks) == ("native: llama", ())
    falcon = footprint_of(checkpoint("falcon"))
    assert "'falcon' is not a native family" in falcon.path
    assert "prefix caching" in falcon.lacks
    odd = edit_config(shutil.copytree(tiny, tmp_path / "odd"), hidden_act="relu")
    assert footprint_of(odd).path == "transformers, because its activation is 'relu'"
    with pytest.raises(SetupError, match=r"num_workers does not apply .* runs on transformers"):
        footprint_of(odd, scaling={"num_workers": 2})
    with pytest.raises(SetupError, match="does not generate text"):
        footprint_of(edit_config(odd, model_type="bert", architectures=["BertForMaskedLM"]))


def test_checking_imports_no_torch(checkpoint):
    program = (
        "import sys; from aviary.config.loader import load_models; from aviary.engine import footprint;"
        "footprint.estimate_footprint(*load_models(sys.argv[1:])); assert 'torch' not in sys.modules"
    )
    subprocess.run([sys.executable, "-c", program, checkpoint("t5")], check=True)


OWN_CODE = """
from transformers import LlamaConfig, LlamaForCausalLM

class AukConfig(LlamaConfig):
    model_type = "auk"

class AukForCausalLM(LlamaForCausalLM):
    config_class = AukConfig
"""


def test_a_checkpoints_own_code_runs_only_if_the_file_trusts_it(tiny, tmp_path, monkeypatch):
    monkeypatch.setattr("transformers.dynamic_module_utils.HF_MODULES_CACHE", str(tmp_path / "modules"))
    folder, witness = shutil.copytree(tiny, tmp_path / "auk"), tmp_path / "ran"
    (folder / "auk.py").write_text(f"{OWN_CODE}\nopen({str(witness)!r}, 'w').close()\n")
    edit_config(
        folder,
        model_type="auk",
        auto_map={"AutoConfig": "auk.AukConfig", "AutoModelForCausalLM": "auk.AukForCausalLM"},
    )
    with pytest.raises(SetupError, match="trust_remote_code"):
        make_engine(folder)
    assert not witness.exists()
    [output] = run(make_engine(folder, init={"trust_remote_code": True}), job(TOKENS[:9], 9, temperature=0))
    assert output.tokens == reference_greedy(tiny, TOKENS[:9], 9)
    assert witness.exists()

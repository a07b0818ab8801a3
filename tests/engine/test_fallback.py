"""Models that run on transformers."""

import shutil
import subprocess
import sys
from dataclasses import replace
from functools import cache

import pytest
import torch

from aviary.errors import SetupError
from aviary.modeling.pretrained.fallback import FallbackModel
from aviary.modeling.pretrained.paged import PagedModel
from tests.support.checkpoints import make_tiny
from tests.support.engines import (
    footprint_of,
    job,
    make_engine,
    reference_greedy,
    reference_logits,
    reference_model,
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
    "bloom": (_BARE | {"max_position_embeddings": ...}, True),
    "mpt": (_BARE | {"max_position_embeddings": ...}, True),
    "t5": (_BARE | _T5, True),
    "bart": (_BARE | _BART | {"init_std": 0.2, "forced_eos_token_id": None}, False),
    "mamba": (_BARE | {"num_attention_heads": ...}, False),
    "lfm2": ({"layer_types": ["conv", "full_attention", "conv"], "conv_L_cache": 9}, False),  # Not native.
    "openai-gpt": (_BARE, False),
}
PAGED = {
    "gptj": _BARE | {"rotary_dim": 8},
    "olmo2": {"num_key_value_heads": 2},
    "starcoder2": {"sliding_window": 12},
    "cohere2": {
        "sliding_window": 20,
        "layer_types": ["sliding_attention", "full_attention", "sliding_attention"],
    },
    "olmoe": {"num_experts": 4, "num_experts_per_tok": 2},
}
EXPERTS = {"num_experts_per_tok": 3, "head_dim": 16}  # With every expert chosen, rounding changes no choice.
ON_KERNELS = {
    "olmoe": EXPERTS | {"num_experts": 3},
    "gpt_oss": EXPERTS | {"num_local_experts": 3},  # Its experts are transposed, and have biases and a clamp.
    "olmo2": PAGED["olmo2"] | {"tie_word_embeddings": True},
    "falcon": _BARE,
    "bart": MODELS["bart"][0],
    "mamba": MODELS["mamba"][0],  # It multiplies by a Linear's weight itself.
    "rwkv": MODELS["mamba"][0] | {"rescale_every": 1},  # It changes its weights in its first pass.
}
FLOAT32 = {"dtype": "float32"}
PROMPTS = [TOKENS[:5], TOKENS[5:45], TOKENS[45:46], TOKENS[5:45]]


@pytest.fixture(scope="module")
def checkpoint(tmp_path_factory):
    return cache(
        lambda name: make_tiny(
            tmp_path_factory.mktemp(name), model_type=name, **PAGED.get(name) or MODELS[name][0]
        )
    )


@pytest.mark.parametrize("name", MODELS)
def test_requests_join_and_leave_a_batch_and_match_transformers(checkpoint, monkeypatch, name):
    folder, sizes, step = checkpoint(name), [], FallbackModel.step
    engine = make_engine(folder, policy={"max_batch_prefill_tokens": 16}, init=FLOAT32)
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


@pytest.mark.parametrize("name", PAGED)
def test_standard_attention_runs_on_the_paged_cache(checkpoint, monkeypatch, name):
    folder, sizes, forward = checkpoint(name), [], PagedModel.forward
    engine = make_engine(folder, policy={"max_batch_prefill_tokens": 16}, init=FLOAT32)
    monkeypatch.setattr(
        PagedModel,
        "forward",
        lambda self, batch, _: sizes.append(len(batch.starts) - 1) or forward(self, batch),
    )
    outputs = run(engine, *(job(prompt, 20, temperature=0) for prompt in PROMPTS))
    assert [output.tokens for output in outputs] == [
        reference_greedy(folder, prompt, 20) for prompt in PROMPTS
    ]
    [again] = run(engine, job(PROMPTS[1], 20, temperature=0))
    assert (again.cached_tokens, again.tokens, max(sizes)) == (32, outputs[1].tokens, 4)
    assert "prefix caching" not in footprint_of(folder).lacks


def test_a_model_whose_logits_the_paged_cache_would_change_keeps_its_own(checkpoint, monkeypatch):
    monkeypatch.setattr("aviary.modeling.pretrained.paged._window_of", lambda *_: 0)
    folder = checkpoint("starcoder2")
    assert not make_engine(folder).runner.shares_prefixes
    engine = make_engine(folder, init=FLOAT32)
    assert not engine.runner.shares_prefixes
    assert run(engine, job(PROMPTS[1], 9, temperature=0))[0].tokens == reference_greedy(folder, PROMPTS[1], 9)


@pytest.mark.parametrize("name", ON_KERNELS)
def test_a_16_bit_checkpoints_matrices_run_on_the_kernels(tmp_path, monkeypatch, name):
    monkeypatch.setenv("AVIARY_KERNELS", "transformers")
    monkeypatch.setattr("aviary.modeling.pretrained.matrices._PASS_ROWS", 33)
    folder = make_tiny(tmp_path, model_type=name, **ON_KERNELS[name])
    engine, prompt = make_engine(folder), TOKENS[:40]
    [output] = run(engine, job(prompt, 12, seed=0, logprobs=0))
    if name == "bart":
        answer = torch.tensor([[0, *output.tokens[:-1]]])
        logits = reference_model(folder)(torch.tensor([prompt]), decoder_input_ids=answer).logits[0]
    else:
        logits = reference_logits(folder, [*prompt, *output.tokens[:-1]])[-12:]
    expected = logits.log_softmax(1)[range(12), output.tokens].tolist()
    assert [entry.logprob for entry in output.logprobs] == pytest.approx(expected, abs=0.1)
    assert engine.weight_bytes < 0.7 * make_engine(folder, init=FLOAT32).weight_bytes
    assert engine.runner.shares_prefixes == (name in ("olmoe", "gpt_oss", "olmo2"))


def test_a_token_that_rounding_sends_to_another_expert_does_not_cost_the_paged_cache(checkpoint):
    assert make_engine(checkpoint("olmoe")).runner.shares_prefixes


def test_a_float32_checkpoint_keeps_its_precision_unless_told_otherwise(checkpoint, tmp_path):
    folder = edit_config(shutil.copytree(checkpoint("falcon"), tmp_path / "falcon"), dtype="float32")
    exact = make_engine(folder, init=FLOAT32).weight_bytes
    assert make_engine(folder).weight_bytes == exact
    assert make_engine(folder, init={"dtype": "bfloat16"}).weight_bytes < 0.7 * exact
    assert footprint_of(folder).worker_bytes[0] == 2 * footprint_of(checkpoint("falcon")).worker_bytes[0]


def test_experts_are_counted_and_a_hybrid_s_keys_are_bounded(checkpoint, monkeypatch):
    folder = checkpoint("olmoe")
    estimate = footprint_of(folder, init=FLOAT32).worker_bytes[0]
    assert estimate == pytest.approx(make_engine(folder, init=FLOAT32).weight_bytes, rel=0.05)
    monkeypatch.setattr("aviary.engine.kv_budget.available_memory", lambda: 40_000_000)
    monkeypatch.setattr("aviary.engine.kv_budget._read_claim", lambda _: 0)
    assert make_engine(checkpoint("lfm2")).limits.kv_tokens < 5000


@pytest.mark.parametrize("name", ["falcon", "t5", "mamba", "olmo2"])
def test_a_sequence_survives_preemption_and_continues_on_another_engine(checkpoint, name):
    jobs = [job(prompt, 24, seed=3, temperature=2) for prompt in PROMPTS]
    expected = [output.tokens for output in run(make_engine(checkpoint(name), init=FLOAT32), *jobs)]
    cramped = make_engine(
        checkpoint(name), policy={"max_batch_total_tokens": 80, "max_total_tokens": 80}, init=FLOAT32
    )
    assert [output.tokens for output in run(cramped, *jobs)] == expected
    assert cramped.load().preemptions
    assert run(cramped, replace(jobs[1], generated=tuple(expected[1][:9])))[0].tokens == expected[1][9:]


@pytest.mark.parametrize("name", ["bloom", "mamba"])
def test_prompts_are_scored(checkpoint, name):
    engine = make_engine(checkpoint(name), policy={"max_batch_prefill_tokens": 16}, init=FLOAT32)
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
        footprint_of(checkpoint("falcon"), scaling={"num_workers": 2})
    with pytest.raises(SetupError, match="cannot generate from text alone with model_type 'blip-2'"):
        footprint_of(edit_config(odd, model_type="blip-2", architectures=["Blip2ForConditionalGeneration"]))
    with pytest.raises(SetupError, match="a Qwen3ForSequenceClassification does not generate text"):
        footprint_of(
            edit_config(
                odd, model_type="qwen3", hidden_act="silu", architectures=["Qwen3ForSequenceClassification"]
            )
        )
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
    engine = make_engine(folder, init=FLOAT32 | {"trust_remote_code": True})
    [output] = run(engine, job(TOKENS[:9], 9, temperature=0))
    assert output.tokens == reference_greedy(tiny, TOKENS[:9], 9)
    assert witness.exists()

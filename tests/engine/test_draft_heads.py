"""Trained draft heads: what they compute, against transformers' own layers, and that they change no text."""

import shutil
from copy import deepcopy
from itertools import product

import pytest
import torch
from safetensors.torch import load_file, save_file
from transformers import AutoModelForCausalLM

from aviary.engine.spec_decode.drawing import DraftSampler
from aviary.errors import SetupError
from tests.engine.test_overlap import JOBS
from tests.support.checkpoints import make_tiny, perturb
from tests.support.engines import footprint_of, job, make_engine, reference_model, run
from tests.support.families import TOKENS, edit_config


def rms(rows, scales, model):
    return (
        torch.nn.functional.rms_norm(rows, rows.shape[-1:], eps=getattr(model.config, "rms_norm_eps", 1e-5))
        * scales
    )


# For each family: the model's layers that the head's are copies of, where those go, and the names of the
# norms of the embedding, the state and the result, and of the matrix that joins the first two.
QWEN = {1: "mtp.layers.0."}, "mtp.", ("pre_fc_norm_embedding", "pre_fc_norm_hidden", "norm", "fc")
DEEPSEEK = {2: "model.layers.3."}, "model.layers.3.", ("enorm", "hnorm", "shared_head.norm", "eh_proj")
OWN_HEADS = {
    "qwen3_5": QWEN,
    "glm4_moe": DEEPSEEK,
    "deepseek_v3": DEEPSEEK,
    "qwen2-yarn": (  # As MiMo.
        {2: "model.mtp_layers.0."},
        "model.mtp_layers.0.",
        ("token_layernorm", "hidden_layernorm", "final_layernorm", "input_proj"),
    ),
    "nemotron_h-experts": (
        {2: "mtp.layers.0.", 3: "mtp.layers.1."},
        "mtp.layers.",
        ("0.enorm", "0.hnorm", "1.final_layernorm", "0.eh_proj"),
    ),
}


def with_own_head(folder, original, layers, prefix, names):
    """The head's layers are copies of the model's. Returns the settings, and the head in plain torch."""
    shutil.copytree(original, folder)
    model, weights = reference_model(original), load_file(original / "model.safetensors")
    size, kind = model.config.hidden_size, model.config.model_type
    torch.manual_seed(0)
    *scales, join = own = [*(1 + torch.randn(3, size) / 4), torch.randn(size, 2 * size) / 9]
    for (name, weight), (index, layer) in product(list(weights.items()), layers.items()):
        if rest := name.partition(f"layers.{index}.")[2]:
            weights[layer + rest] = weight.clone()
    weights |= {
        f"{prefix}{name}.weight": (each - ("qwen3" in kind) * (each.ndim == 1)).clone()
        for name, each in zip(names, own, strict=True)
    }
    save_file(weights, folder / "model.safetensors")
    edit_config(folder, num_nextn_predict_layers=1, model_type="mimo" if kind == "qwen2" else kind)
    alone = deepcopy(model.model)
    alone.layers, alone.norm = alone.layers[min(layers) : max(layers) + 1], torch.nn.Identity()
    if kind == "nemotron_h":
        alone.norm_f = alone.norm
    else:
        alone.config.layer_types = ["full_attention"] * 3

    def head(states, tokens):
        halves = [rms(alone.get_input_embeddings()(tokens), scales[0], model), rms(states, scales[1], model)]
        joined = torch.cat(halves[::-1] if kind == "qwen2" else halves, 1) @ join.T
        result = rms(
            alone(inputs_embeds=joined[None], use_cache=False).last_hidden_state[0], scales[2], model
        )
        return model.lm_head(result), result

    return {"method": "mtp"}, lambda tokens: model.model(tokens[None]).last_hidden_state[0], head


def with_eagle(folder, original):
    model = reference_model(shutil.copytree(original, folder))
    config, size = deepcopy(model.config), model.config.hidden_size
    config.num_hidden_layers, config.draft_vocab_size = 1, 100
    torch.manual_seed(0)
    own = AutoModelForCausalLM.from_config(config).model.requires_grad_(False)
    layer = own.layers[0]
    for name in ("q_proj", "k_proj", "v_proj"):
        setattr(
            layer.self_attn,
            name,
            torch.nn.Linear(2 * size, getattr(layer.self_attn, name).out_features, bias=False),
        )
    layer.hidden_norm = deepcopy(layer.input_layernorm)
    perturb(own)
    rest = {
        "fc.weight": torch.randn(size, 3 * size) / 20,
        "lm_head.weight": torch.randn(100, size) / 9,
        "d2t": torch.arange(100) * 2,
    }
    config.save_pretrained(head_folder := folder / "eagle")
    weights = {f"midlayer.{name}": weight for name, weight in layer.state_dict().items()}
    save_file(weights | rest | {"norm.weight": own.norm.weight.data}, head_folder / "model.safetensors")

    def states_of(tokens):
        inputs = model.model(tokens[None], output_hidden_states=True).hidden_states
        return torch.cat([inputs[at][0] for at in (2, 4, 5)], 1) @ rest["fc.weight"].T

    def head(states, tokens):
        both = torch.cat(
            [layer.input_layernorm(model.model.embed_tokens(tokens)), layer.hidden_norm(states)], 1
        )[None]
        turns = own.rotary_emb(both, torch.arange(len(tokens))[None])
        states = states + layer.self_attn(both, turns, None)[0][0]
        states = states + layer.mlp(layer.post_attention_layernorm(states))
        return own.norm(states) @ rest["lm_head.weight"].T, states

    return {"method": "eagle3", "model_id": str(head_folder)}, states_of, head


@pytest.fixture(scope="module", params=[*OWN_HEADS, "eagle3"])
def case(request, tmp_path_factory, variant):
    folder = tmp_path_factory.mktemp("head") / "model"
    if request.param == "eagle3":
        return folder, *with_eagle(folder, make_tiny(folder.with_name("plain"), num_hidden_layers=8))
    return folder, *with_own_head(folder, variant(request.param), *OWN_HEADS[request.param])


@torch.no_grad()
def test_every_draft_comes_from_the_heads_true_logits(case, monkeypatch):
    (folder, speculation, states_of, head), seen, extend = case, [], DraftSampler.extend

    def note(sampler, drafts, drawing, logits):
        seen.extend(
            (each.sequence.tokens.copy(), drafts[each].copy(), row.clone())
            for each, row in zip(drawing, logits, strict=True)
        )
        extend(sampler, drafts, drawing, logits)

    monkeypatch.setattr(DraftSampler, "extend", note)
    engine = make_engine(
        folder, speculation=speculation, init={"dtype": "float32"}, policy={"max_batch_prefill_tokens": 16}
    )
    run(engine, job(TOKENS[:40], 9, seed=1), job(TOKENS[50:], 9, seed=2))
    run(engine, job(TOKENS[:60], 5, seed=3))  # Its first 32 tokens are cached, in the head as well.
    assert any(drafts for _, drafts, _ in seen) and len(seen[-1][0]) > 60
    for known, drafts, logits in seen:
        states = states_of(torch.tensor(known[:-1]))
        for count in range(len(drafts) + 1):
            expected, results = head(states, torch.tensor(known[1:] + drafts[:count]))
            states = torch.cat([states, results[-1:]])
        torch.testing.assert_close(logits, expected[-1], atol=1e-3, rtol=0)


def test_it_changes_no_text(case):
    folder, speculation, *_ = case
    # With few tokens to choose from, even an untrained head is often right.
    jobs = [
        *JOBS,
        *(
            job(TOKENS[seed:], 40, seed=seed, logit_bias=dict.fromkeys([12, 15, 18], 30.0), temperature=5)
            for seed in range(4)
        ),
    ]
    engine, plain = make_engine(folder, speculation=speculation), make_engine(folder)
    for some in [jobs, *(jobs[start : start + 2] for start in range(0, len(jobs), 2))]:
        assert [each.tokens for each in run(engine, *some)] == [each.tokens for each in run(plain, *some)]
    assert engine.load().draft_tokens > engine.load().accepted_tokens > 10


def test_a_head_that_is_missing_or_another_models_is_refused(tiny, other_tiny, variant, tmp_path):
    with pytest.raises(SetupError, match="no multi-token head"):
        footprint_of(tiny, speculation={"method": "mtp"})
    stripped = edit_config(shutil.copytree(variant("qwen3_5"), tmp_path / "model"), mtp_num_hidden_layers=1)
    with pytest.raises(SetupError, match="no multi-token head"):
        footprint_of(stripped, speculation={"method": "mtp"})
    with pytest.raises(SetupError, match="no EAGLE-3 head for this model"):
        footprint_of(tiny, speculation={"method": "eagle3", "model_id": str(other_tiny)})

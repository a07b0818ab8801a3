"""LoRA adapters against PEFT."""

import json
import shutil

import pytest
import torch

from aviary.config.schema import ModelConfig
from aviary.engine.identity import identify_weights
from aviary.engine.inputs.processor import InputProcessor
from aviary.engine.limits import resolve_limits
from aviary.engine.request import Conversation, Request
from aviary.errors import SetupError
from aviary.kernels.native import NativeKernels
from aviary.kernels.reference.kernels import ReferenceKernels
from tests.support.adapters import make_adapter, peft_logits
from tests.support.engines import (
    KERNELS,
    NATIVE,
    all_logits,
    job,
    make_engine,
    model_file,
    reference_logits,
    run,
)
from tests.support.families import TOKENS
from tests.support.prequantized import make_prequantized

LARK = {"r": 20, "target_modules": ["v_proj", "up_proj"], "use_rslora": True, "alpha_pattern": {"v_proj": 15}}


@pytest.fixture(scope="module")
def adapters(tmp_path_factory, tiny):
    return {
        "wren": make_adapter(tmp_path_factory.mktemp("wren"), tiny),
        "lark": make_adapter(tmp_path_factory.mktemp("lark"), tiny, seed=1, **LARK),
    }


def listed(adapters):
    return [{"model_id": name, "hf_model_id": str(folder)} for name, folder in adapters.items()]


def test_each_matches_peft_in_one_batch_with_another_and_the_base_model(tiny, adapters):
    engine = make_engine(tiny, init={"dtype": "float32"}, lora_adapters=listed(adapters))
    names = ["wren", "", "lark", "wren"]
    outputs = run(engine, *(job(TOKENS[:40], 20, temperature=0, logprobs=0, adapter=name) for name in names))
    for name, output in zip(names, outputs, strict=True):
        text = TOKENS[:40] + output.tokens
        logits = peft_logits(tiny, adapters[name], text) if name else reference_logits(tiny, text)
        logprobs, tokens = logits[39:-1].log_softmax(1).max(1)
        assert output.tokens == tokens.tolist()
        assert [entry.logprob for entry in output.logprobs] == pytest.approx(logprobs.tolist(), abs=1e-4)
    assert len({tuple(output.tokens) for output in outputs}) == 3
    assert [output.cached_tokens for output in outputs] == [0, 0, 0, 32]


def test_on_native_kernels_neighbours_change_nothing(tiny, adapters):
    jobs = [job(TOKENS[:9], 12, seed=1, logprobs=1, adapter=name) for name in ("wren", "", "lark")]
    together = run(make_engine(tiny, lora_adapters=listed(adapters)), *jobs)
    for each, output in zip(jobs, together, strict=True):
        own = {name: folder for name, folder in adapters.items() if name == each.adapter}
        assert run(make_engine(tiny, lora_adapters=listed(own)), each)[0].logprobs == output.logprobs


@pytest.mark.parametrize("name", ["llama-odd-sizes", "gpt2", "gpt_neox", "phi3", "gemma3", "mixtral"])
def test_every_layout_of_projections_matches_peft(variant, tmp_path, name):
    targets = {"target_modules": ["q_proj", "o_proj"]} if name == "mixtral" else {}
    adapter = make_adapter(tmp_path, variant(name), **targets)
    expected, options = peft_logits(variant(name), adapter, TOKENS), {"adapters": [adapter], "adapter": 0}
    assert (expected - reference_logits(variant(name), TOKENS)).abs().mean() > 0.1
    logits = all_logits(variant(name), ReferenceKernels(torch.float32), TOKENS, **options)
    torch.testing.assert_close(logits, expected, atol=2e-4, rtol=0)
    for kernels in KERNELS:
        assert (
            all_logits(variant(name), NativeKernels(kernels, 1), TOKENS, **options) - expected
        ).abs().median() < 0.02


def test_an_adapter_runs_on_a_quantized_checkpoint(tmp_path):
    quantized, restored = make_prequantized(tmp_path, "gptq", act_order=True)
    adapter = make_adapter(tmp_path / "adapter", restored)
    logits = all_logits(quantized, NativeKernels(NATIVE[0], 1), TOKENS, adapters=[adapter], adapter=0)
    assert (logits - peft_logits(restored, adapter, TOKENS)).abs().median() < 0.05


def test_new_adapter_weights_are_new_weights(tiny, adapters):
    def identify(folder):
        config = ModelConfig.model_validate(model_file(tiny, lora_adapters=listed({"wren": folder})))
        return identify_weights(config, tiny, [folder])

    assert identify(adapters["wren"]) != identify(adapters["lark"])


@pytest.mark.parametrize(
    "change",
    [{"lora_bias": True}, {"modules_to_save": ["norm"]}, {"bias": "all"}, {"peft_type": "IA3"}],
    ids=str,
)
def test_what_is_more_than_lora_is_refused_by_name(tiny, adapters, tmp_path, change):
    path = shutil.copytree(adapters["wren"], tmp_path / "wren") / "adapter_config.json"
    path.write_text(json.dumps(json.loads(path.read_text()) | change))
    with pytest.raises(SetupError, match=next(iter(change))):
        make_engine(tiny, lora_adapters=listed({"wren": path.parent}))


def test_an_adapter_that_does_not_fit_is_refused(tiny, variant, adapters, tmp_path):
    with pytest.raises(SetupError, match="has the shape"):
        make_engine(variant("llama-odd-sizes"), lora_adapters=listed(adapters))
    with pytest.raises(SetupError, match="lm_head"):
        make_engine(
            tiny, lora_adapters=listed({"wren": make_adapter(tmp_path, tiny, target_modules=["lm_head"])})
        )
    with pytest.raises(SetupError, match=r"adapter_config\.json is missing"):
        make_engine(tiny, lora_adapters=listed({"wren": tiny}))


@pytest.mark.parametrize("name", ["llama-biases", "gpt2"])
@pytest.mark.parametrize(
    "more", [{"use_dora": True}, {"modules_to_save": ["embed_tokens", "wte", "lm_head"]}], ids=str
)
def test_dora_and_saved_embeddings_match_peft_and_leave_others_alone(variant, tmp_path, name, more):
    base = variant(name)
    folders = [make_adapter(tmp_path / "plain", base), make_adapter(tmp_path / "more", base, seed=1, **more)]
    wanted = [reference_logits(base, TOKENS), *(peft_logits(base, folder, TOKENS) for folder in folders)]
    for adapter, expected in enumerate(wanted, -1):
        for kernels, bound in ((ReferenceKernels(torch.float32), 2e-4), (NativeKernels(NATIVE[0], 1), 0.2)):
            logits = all_logits(base, kernels, TOKENS, adapters=folders, adapter=adapter)
            torch.testing.assert_close(logits, expected, atol=bound, rtol=0)


def test_an_adapter_s_own_chat_template_is_used(tiny, adapters, tmp_path):
    own = shutil.copytree(adapters["wren"], tmp_path / "wren")
    (own / "chat_template.jinja").write_text("Wren: {{ messages[0].content }}")
    config = ModelConfig.model_validate(model_file(tiny, lora_adapters=listed(adapters | {"wren": own})))
    processor, chat = (
        InputProcessor(config, tiny),
        Conversation(messages=({"role": "user", "content": "Hi"},)),
    )

    def prompt(adapter):
        [job] = processor.prepare(Request(prompts=(chat,), adapter=adapter), resolve_limits(config, 99)).jobs
        assert job.prompt == processor.tokenize(chat, adapter, add_special_tokens=True)
        return processor.tokenizer.vocabulary.decode(job.prompt, keep_special=True)

    assert prompt("wren") == "Wren: Hi"
    assert prompt("lark") == prompt("") != "Wren: Hi"

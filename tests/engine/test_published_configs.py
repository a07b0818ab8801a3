"""`aviary check` on the configs of published checkpoints, with no weights and no tokenizer."""

import json
import re

import pytest
import torch
import transformers
from typer.testing import CliRunner

from aviary.cli.main import app
from tests.support.paths import DATA

CONFIGS = DATA / "checkpoint-configs"
pytestmark = pytest.mark.skipif(not CONFIGS.is_dir(), reason="needs the published configs")


@pytest.fixture(scope="module")
def found():
    folders = sorted(CONFIGS.glob("*/"))
    result = CliRunner().invoke(app, ["check", "--json", *(f"--model={folder}" for folder in folders)])
    report = json.loads(result.stdout)
    assert (result.exit_code, report["ok"], len(report["models"])) == (1, False, len(folders))
    return report["models"]


def test_most_are_native_and_the_others_say_what_they_lack(found):
    others = {name: model for name, model in found.items() if not model["path"].startswith("native")}
    assert len(found) - len(others) >= 86
    assert all("is not a native family" in model["path"] for model in others.values())
    assert all(model.get("lacks") or model["error"] for model in others.values())


def test_formats_are_named(found):
    kinds = {"NVFP4": "nvfp4", "FP8": "fp8", "MIXED_PRECISION": "mixed"}
    for name, model in found.items():
        text = "".join(path.read_text() for path in sorted((CONFIGS / name).glob("*.json"), reverse=True))
        said = re.findall(r'"quant_algo": "(\w+)"', text) or re.findall(r'"quant_method": "(.+?)"', text)
        wanted = "mixed" if "MIXED_PRECISION" in said else kinds.get(said[0], said[0]) if said else "plain"
        assert (name, model["weight_format"]) == (name, wanted)


# The bits of a stored weight, by a pattern for its name. The rest have 16.
STORED = {
    "Qwen--Qwen3.5-35B-A3B": {},
    "Qwen--Qwen3.5-27B": {},
    "Qwen--Qwen3-VL-30B-A3B-Instruct": {},
    "google--gemma-4-26B-A4B": {},
    "meta-llama--Llama-4-Maverick-17B-128E-Instruct": {},
    "nvidia--Nemotron-H-56B-Base-8K": {},
    "zai-org--GLM-5.2": {},
    "LiquidAI--LFM2-1.2B": {},
    "Qwen--Qwen3-Next-80B-A3B": {},
    "ibm-granite--granite-3.3-8b-instruct-FP8": {"layers": 8},
    "poolside--Laguna-XS.2-FP8": {"self_attn": 16, "layers": 8},
    "deepseek-ai--DeepSeek-V3.2": {"layers": 8},
    "MiniMaxAI--MiniMax-M2.5": {"layers": 8},
    "nvidia--Llama-3.1-70B-Instruct-FP8": {"layers": 8},
    "nvidia--NVIDIA-Nemotron-3-Super-120B-A12B-FP8": {"layers": 8},
    "openai--gpt-oss-20b": {"experts": 4.25},
    "moonshotai--Kimi-K2.5": {r"\.experts": 4.5},
    "nvidia--Gemma-4-31B-IT-NVFP4": {"mlp": 4.5},
    "nvidia--Qwen3.5-122B-A10B-NVFP4": {r"\.experts": 4.5},
    "nvidia--Qwen3.6-27B-NVFP4": {"mlp|lm_head": 4.5, "layers": 8},
    "nvidia--NVIDIA-Nemotron-3.5-Lightning-30B-A3B-NVFP4": {"experts|lm_head": 4.5, "in_proj|out_proj": 8},
}


@pytest.mark.parametrize("name", STORED)
def test_memory_is_that_of_the_stored_parameters(found, name):
    config = transformers.AutoConfig.from_pretrained(
        CONFIGS / name, trust_remote_code=False
    ).get_text_config()
    with torch.device("meta"):
        model = transformers.AutoModel.from_config(config, trust_remote_code=False)
    counts = {key: each.numel() for key, each in model.named_parameters()}
    counts |= {} if config.tie_word_embeddings else {"lm_head": config.vocab_size * config.hidden_size}
    rules = STORED[name].items()
    bits = sum(
        count * next((bits for each, bits in rules if re.search(each, key)), 16)
        for key, count in counts.items()
    )
    assert found[name]["worker_bytes"] == [pytest.approx(bits / 8, rel=0.05)]


def test_transformers_can_build_each_model_that_is_left_to_it(found):
    left = [
        name for name, model in found.items() if model["path"].startswith("trans") and "error" not in model
    ]
    assert left
    for name in left:
        config = transformers.AutoConfig.from_pretrained(CONFIGS / name, trust_remote_code=False)
        with torch.device("meta"):
            model = transformers.AutoModelForCausalLM.from_config(config, trust_remote_code=False)
        assert found[name]["worker_bytes"] == [pytest.approx(4 * model.num_parameters(), rel=0.1)], name

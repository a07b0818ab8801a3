"""The catalog's chat models, as far as their published configs and templates show without the weights."""

import json
import re

import pytest
import torch

from aviary.config.catalog import catalog_files
from aviary.config.loader import load_models
from aviary.engine.footprint import estimate_footprint
from aviary.engine.kv_budget import KVBudget
from aviary.modeling.chat_templates import BY_MODEL_TYPE
from aviary.modeling.checkpoint import Checkpoint
from aviary.modeling.sharding import Place, plan_shard
from aviary.modeling.sizes import block_bytes, lay_out_cache, weight_bytes
from aviary.modeling.spec import read_spec
from tests.support.checkpoints import make_tiny
from tests.support.engines import model_file
from tests.support.families import VARIANTS
from tests.support.local import ThreadBackend, serving
from tests.support.paths import DATA, ROOT
from tests.support.templates import _MARKERS, END_OF_TURN, TEMPLATES, needs_templates
from tests.support.wire import Api, saying

pytestmark = needs_templates

# The published config of each model for GPUs, and if its template is at hand, that and a tiny shape.
PUBLISHED = {
    "DeepSeek-V3.2": ("deepseek-ai--DeepSeek-V3.2", None, "deepseek_v32"),
    "GLM-5.2-FP8": ("zai-org--GLM-5.2-FP8",),
    "Gemma-4-31B-IT-NVFP4": ("nvidia--Gemma-4-31B-IT-NVFP4", "google-gemma-4-31B-it", "gemma4_moe"),
    "Llama-3.1-8B-Instruct": ("meta-llama--Meta-Llama-3.1-8B", "meta-llama-Llama-3.1-8B-Instruct", "llama3"),
    "Llama-3.3-70B-Instruct": (
        "meta-llama--Llama-3.3-70B-Instruct",
        "meta-llama-Llama-3.3-70B-Instruct",
        "llama3",
    ),
    "MiniMax-M2.7": ("MiniMaxAI--MiniMax-M2.7",),
    "Nemotron-3-Nano-30B-A3B-NVFP4": (
        "nvidia--NVIDIA-Nemotron-3-Nano-30B-A3B-NVFP4",
        "NVIDIA-Nemotron-3-Nano-30B-A3B-BF16",
        "nemotron_h-experts",
    ),
    "Qwen3-0.6B": ("Qwen--Qwen3-0.6B", "Qwen-Qwen3-0.6B", "qwen3"),
    "Qwen3-30B-A3B-Instruct-2507": ("Qwen--Qwen3-30B-A3B",),  # Of the same shape.
    "Qwen3.5-27B": ("Qwen--Qwen3.5-27B", "Qwen3.5-4B", "qwen3_5"),
    "Qwen3.6-35B-A3B-NVFP4": ("nvidia--Qwen3.6-35B-A3B-NVFP4",),
    "gpt-oss-120b": ("openai--gpt-oss-120b", "openai-gpt-oss-120b", "gpt_oss"),
    "gpt-oss-20b": ("openai--gpt-oss-20b", "openai-gpt-oss-120b", "gpt_oss"),
}
HARDWARE = re.compile(r"(?i)for (one|four|eight) GPUs? of (\d+) GB")
BESIDE_THE_WEIGHTS = 4e9  # Buffers, graphs, CUDA's context, and a vision tower with its activations.
SEEDS = {
    "type": "object",
    "properties": {"kind": {"enum": ["millet"], "type": "string"}},
    "required": ["kind"],
}
FEED = {"name": "feed", "description": "Feeds.", "parameters": SEEDS | {"additionalProperties": False}}


@pytest.mark.parametrize(
    "name", [name for name in PUBLISHED if HARDWARE.search(catalog_files()[name].read_text())]
)
def test_it_reaches_the_context_that_check_claims_on_the_gpus_that_its_file_names(name, monkeypatch):
    [config], folder = load_models([name]), DATA / "checkpoint-configs" / PUBLISHED[name][0]
    count, gigabytes = HARDWARE.search(catalog_files()[name].read_text()).groups()
    assert config.scaling_config.num_workers == {"one": 1, "four": 4, "eight": 8}[count]
    limits, spec = estimate_footprint(config, folder).limits, read_spec(Checkpoint(folder))
    place, init = Place(0, config.scaling_config.num_workers), config.engine_config.model_init_kwargs
    shard, layout = plan_shard(spec, place), lay_out_cache(spec, place, limits.context)
    total, taken = int(gigabytes) * 2**30, weight_bytes(spec, shard, init) + BESIDE_THE_WEIGHTS
    monkeypatch.setattr(torch.cuda, "mem_get_info", lambda: (total - taken, total))
    monkeypatch.setattr(torch.cuda, "memory_reserved", lambda: taken)
    room = KVBudget(config, "cuda").bytes // (1 + spec.is_recurrent)  # States may take half.
    blocks = room // block_bytes(spec, shard, init, layout)
    assert layout.longest_context(blocks, limits.context, 2 * limits.prefill_tokens) == limits.context


@pytest.mark.parametrize("name", [name for name in PUBLISHED if len(PUBLISHED[name]) > 1])
def test_its_family_chats_calls_a_tool_and_stops_with_its_template(name, tmp_path):
    [config], (_, template, shape) = load_models([name]), PUBLISHED[name]
    markers = sorted(set(re.findall(_MARKERS, TEMPLATES.get(template) or BY_MODEL_TYPE[shape])))
    folder = make_tiny(
        tmp_path,
        template=TEMPLATES.get(template),
        added=markers,
        **VARIANTS[shape] | {"max_position_embeddings": 8192},
    )
    added = json.loads((folder / "tokenizer.json").read_text())["added_tokens"]
    ends = [token["id"] for token in added if END_OF_TURN.fullmatch(token["content"])]
    (folder / "generation_config.json").write_text(json.dumps({"eos_token_id": ends}))
    generation = config.engine_config.generation.model_dump(exclude_unset=True)
    with serving(ThreadBackend(model_file(folder, "wren", generation=generation))) as url:
        api, messages = Api(url, "wren"), [{"role": "user", "content": "Feed the wren."}]
        tools = {
            "tools": [{"type": "function", "function": FEED | {"strict": True}}],
            "thinking_token_budget": 2,
            "seed": 1,
        }
        [choice] = api.chat(messages, tool_choice="required", parallel_tool_calls=False, **tools)["choices"]
        [call] = choice["message"]["tool_calls"]
        assert (choice["finish_reason"], json.loads(call["function"]["arguments"])) == (
            "tool_calls",
            {"kind": "millet"},
        )
        messages += [choice["message"], {"role": "tool", "tool_call_id": call["id"], "content": "Eaten."}]
        [choice] = api.chat(messages, tool_choice="none", **tools, **saying("It ate."))["choices"]
        assert (choice["finish_reason"], choice["message"]["content"]) == ("stop", "It ate.")


def test_the_manual_names_the_chat_models_that_these_tests_leave_out():
    [sentence] = re.findall(r"No template has been tried for .*", (ROOT / "docs/models.md").read_text())
    run_for_real = ("Smol", "all-Mini", "ms-marco", "whisper", "flan-t5", "granite")
    untried = {
        name
        for name in catalog_files()
        if len(PUBLISHED.get(name, ())) < 2 and not name.startswith(run_for_real)
    }
    assert set(re.findall("`(.+?)`", sentence)) == untried

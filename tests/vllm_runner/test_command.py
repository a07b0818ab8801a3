"""Model files become command lines, and vLLM's own parser reads those."""

import json
import subprocess
from pathlib import Path

import pytest
import yaml

from aviary.config.loader import load_models
from aviary.config.schema import EngineConfig, ModelConfig, ModelInit, Policy, ScalingConfig
from aviary.engine.vllm.command import ModelFiles, NodeRole, serve_arguments
from aviary.engine.vllm.sizing import estimate_on_vllm
from aviary.modeling.checkpoint import Checkpoint
from tests.support.checkpoints import MINILM, download
from tests.support.engines import model_file
from tests.support.manifests import documents, find_all
from tests.support.paths import DATA, ROOT
from tests.vllm_runner.support import VLLM, needs_vllm

# It runs in vLLM's Python, and prints the settings that each command line gives.
PARSE = """
import json, sys
from vllm.engine.arg_utils import AsyncEngineArgs
from vllm.entrypoints.cli.serve import ServeSubcommand
from vllm.utils.argparse_utils import FlexibleArgumentParser
parser, serve, found = FlexibleArgumentParser(), ServeSubcommand(), {}
serve.subparser_init(parser.add_subparsers(dest="subparser"))
for name, line in json.load(sys.stdin).items():
    serve.validate(arguments := parser.parse_args(line))
    arguments.model = arguments.model_tag
    AsyncEngineArgs.from_cli_args(arguments)
    found[name] = vars(arguments)
print(json.dumps(found, default=repr))
"""
GPU = {"num_gpus_per_worker": 1}
# What a file says, and what vLLM must then have.
TRANSLATIONS = {
    "plain": ({}, {"max_model_len": -1, "kv_cache_memory_bytes": None, "tensor_parallel_size": 1}),
    "context": (
        {"policy": {"max_total_tokens": 512, "max_batch_prefill_tokens": 128}},
        {"max_model_len": 512, "max_num_batched_tokens": 128},
    ),
    "cache": ({"policy": {"max_batch_total_tokens": 1024}}, {"kv_cache_memory_bytes": 1280 * 768}),
    "precision": (
        {
            "init": {
                "dtype": "float16",
                "quantize": "fp8",
                "kv_cache_dtype": "int8",
                "trust_remote_code": True,
            }
        },
        {
            "dtype": "float16",
            "quantization": "fp8_per_channel",
            "kv_cache_dtype": "int8_per_token_head",
            "trust_remote_code": True,
        },
    ),
    "share": (
        {"scaling": {"num_gpus_per_worker": 0.5, "gpu_memory_utilization": 0.8}},
        {"gpu_memory_utilization": 0.4},
    ),
    "stages": (
        {"scaling": GPU | {"num_workers": 8, "pipeline_stages": 2}},
        {"tensor_parallel_size": 4, "pipeline_parallel_size": 2},
    ),
    "no prefixes": ({"scheduler": {"prefix_caching": False}}, {"enable_prefix_caching": False}),
    "mtp": (
        {"speculation": {"method": "mtp"}},
        {"speculative_config": {"method": "mtp", "num_speculative_tokens": 1}},
    ),
    "flags win": (
        {"vllm_args": ["--dtype", "float32", "--enforce-eager"]},
        {"dtype": "float32", "enforce_eager": True},
    ),
}


def published_files():
    """Yield the GPU files of the catalog, and the models of each manifest."""
    files = {path.stem: load_models([str(path)])[0] for path in (ROOT / "models").glob("*.yaml")}
    for path in (ROOT / "deploy/kuberay").glob("*.yaml"):
        for text in find_all(documents(path.read_text()), "serveConfigV2"):
            [models] = find_all(yaml.safe_load(text), "models")
            files |= {f"{path.name} {at}": ModelConfig(**model) for at, model in enumerate(models)}
    return {
        name: config
        for name, config in files.items()
        if config.scaling_config.num_gpus_per_worker or ".yaml" in name
    }


@pytest.fixture(scope="module")
def parsed(tiny):
    def line(config, folder=tiny, role=NodeRole()):  # noqa: B008
        estimate_on_vllm(config, Checkpoint(folder))
        return serve_arguments(config, ModelFiles(folder), role, Path("/run/socket"))

    configs = {
        name: ModelConfig(**model_file(tiny, **{"scaling": GPU} | given))
        for name, (given, _) in TRANSLATIONS.items()
    }
    lines = {name: line(config) for name, config in configs.items()}
    for rank in range(2):
        lines[f"node {rank}"] = line(configs["stages"], role=NodeRole(rank, 2, meeting=("10.0.0.1", 4000)))
    lines["embedder"] = line(ModelConfig(**model_file(MINILM, scaling=GPU)), download(MINILM))
    for name, config in published_files().items():  # With its own config, where that is at hand.
        own = DATA / "checkpoint-configs" / config.model_id.replace("/", "--")
        lines[name] = line(config, own if own.is_dir() else tiny)
    python = Path(VLLM).resolve().with_name("python")
    printed = subprocess.run(
        [python, "-I", "-c", PARSE], input=json.dumps(lines), capture_output=True, text=True
    )
    assert printed.returncode == 0, printed.stderr
    return json.loads(printed.stdout.splitlines()[-1])


@needs_vllm
@pytest.mark.slow
def test_vllm_reads_each_key_as_the_file_means_it(parsed):
    for name, (_, wanted) in TRANSLATIONS.items():
        assert (name, {key: parsed[name][key] for key in wanted}) == (name, wanted)
    first, second = (
        [parsed[f"node {rank}"][key] for key in ("nnodes", "node_rank", "headless", "master_port", "seed")]
        for rank in range(2)
    )
    assert (first[:4], second[:4]) == ([2, 0, False, 4000], [2, 1, True, 4000]) and first[4] == second[4]
    assert parsed["plain"]["seed"] != parsed["context"]["seed"]
    assert parsed["embedder"]["runner"] == "pooling"


@needs_vllm
@pytest.mark.slow
def test_vllm_accepts_every_gpu_file_of_the_catalog_and_every_manifest(parsed):
    files = published_files()
    assert len(files) >= 16
    for name, config in files.items():
        workers = parsed[name]["tensor_parallel_size"] * parsed[name]["pipeline_parallel_size"]
        assert (workers, parsed[name]["max_num_seqs"]) == (
            config.scaling_config.num_workers,
            config.deployment_config.max_ongoing_requests,
        )


def test_no_key_of_a_model_file_is_new_to_the_vllm_runner():
    """A new key that changes what an engine does must be translated in command.py, or named in support.py."""
    known = """model_id hf_model_id model_url model_description task runner vllm_args truncate_prompt_tokens
    rerank_prompt s3_mirror_config runtime_env model_init_kwargs scheduler generation speculation
    remote lora_source max_loras max_lora_rank
    lora_adapters revision dtype config_overrides quantize kv_cache_dtype trust_remote_code max_input_length
    max_total_tokens max_batch_prefill_tokens max_batch_total_tokens num_workers pipeline_stages
    num_gpus_per_worker gpu_memory_utilization num_cpus_per_worker placement_strategy resources_per_worker
    pg_timeout_s prefill tpu"""
    sections = (EngineConfig, ModelInit, Policy, ScalingConfig)
    assert {key for section in sections for key in section.model_fields} == set(known.split())

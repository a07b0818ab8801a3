"""Translates a model file into the command line and the environment of `vllm serve`."""

import json
import secrets
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any, NamedTuple
from zlib import crc32

from aviary.config.schema import ModelConfig
from aviary.engine.request import MAX_IMAGES
from aviary.engine.tasks import task_of
from aviary.engine.vllm.sizing import cache_bytes, expected_limits
from aviary.engine.vllm.support import highest_rank
from aviary.modeling.checkpoint import Checkpoint
from aviary.modeling.pretrained.embedding_spec import read_embedding_spec
from aviary.modeling.vision.families import read_vision

BASE_MODEL = "base"  # The model's name in vLLM. Adapters are served under names of their own.
_USUAL_GPU_SHARE = 0.9
_LORA_RANKS = (8, 16, 32, 64, 128, 256, 320, 512)  # The values that --max-lora-rank takes.
_ADAPTERS_IN_A_BATCH = 8
_SPECULATION: dict[str, dict[str, Any]] = {
    "ngram": {"method": "ngram", "num_speculative_tokens": 4, "prompt_lookup_max": 4},
    "draft": {"method": "draft_model", "num_speculative_tokens": 4},
    "mtp": {"method": "mtp", "num_speculative_tokens": 1},
    "eagle3": {"method": "eagle3", "num_speculative_tokens": 3},
}
_POOLING = {"cls": "CLS", "mean": "MEAN", "lasttoken": "LAST"}

Flags = dict[str, object]  # True stands for a flag with no value. One with None or False is left out.


class ModelFiles(NamedTuple):
    """Local folders. vLLM downloads nothing."""

    checkpoint: Path
    adapters: Sequence[Path] = ()
    draft: Path | None = None


class NodeRole(NamedTuple):
    """A node's place in a multi-node vLLM. The first node has the server, and the others join it."""

    rank: int = 0
    nodes: int = 1
    host: str = "127.0.0.1"
    meeting: tuple[str, int] | None = None  # The first node's host and port, if there are several nodes.


def serve_arguments(config: ModelConfig, files: ModelFiles, role: NodeRole, socket: Path) -> list[str]:
    """Return the command-line arguments, from "serve" on, that start vLLM for a model's config.

    Its `vllm_args` override the flags made from its other keys, but not those for placement and connection.
    """
    checkpoint = Checkpoint(files.checkpoint)
    embeds = task_of(config, checkpoint) == "embed"
    own = _embedding_flags(config, checkpoint) if embeds else _generation_flags(config, checkpoint, files)
    return [
        "serve",
        str(files.checkpoint),
        *_spell(_model_flags(config, checkpoint) | own | {"seed": _shared_seed(role)}),
        *config.engine_config.vllm_args,
        *_spell(_placement_flags(config, role) | _connection_flags(role, socket)),
    ]


def serve_environment(
    config: ModelConfig, inherited: Mapping[str, str], command: str, role: NodeRole, threads: int
) -> dict[str, str]:
    """Return the environment for `vllm serve`. `threads` are each worker's, if it computes on CPUs."""
    defaults = {
        "HF_HUB_OFFLINE": "1",
        "LLGUIDANCE_LOG_LEVEL": "0",  # Its warnings quote the answer.
        "VLLM_HOST_IP": role.host,
        "VLLM_CPU_OMP_THREADS_BIND": "nobind",  # Or several models would all take the same cores.
    }
    fixed = {
        "DO_NOT_TRACK": "1",
        "VLLM_NO_USAGE_STATS": "1",
        "VLLM_API_KEY": "",  # Only the socket's owner can reach it.
        "VLLM_ALLOW_RUNTIME_LORA_UPDATING": "1",
        "VLLM_HTTP_TIMEOUT_KEEP_ALIVE": "3600",  # So that only a death closes a connection.
        "PYTHONUNBUFFERED": "1",
        "PATH": f"{Path(command).resolve().parent}:{inherited.get('PATH', '')}",  # For its compilers' tools.
    }
    if not config.scaling_config.num_gpus_per_worker:
        defaults["OMP_NUM_THREADS"], fixed["CUDA_VISIBLE_DEVICES"] = str(threads), ""
    return defaults | dict(inherited) | fixed


def _spell(flags: Flags) -> list[str]:
    """Turn flags into command-line arguments, with a mapping written as JSON."""
    arguments = []
    for name, value in flags.items():
        if value is True:
            arguments.append(f"--{name}")
        elif value is not None and value is not False:
            arguments += [f"--{name}", json.dumps(value) if isinstance(value, dict) else str(value)]
    return arguments


def _shared_seed(role: NodeRole) -> int:
    """Return a seed that a group's nodes agree on, or a random one for a single node.

    With vLLM's default of 0, every replica would draw the same answers.
    """
    return crc32(repr(role.meeting).encode()) >> 1 if role.meeting else secrets.randbits(31)


def _model_flags(config: ModelConfig, checkpoint: Checkpoint) -> Flags:
    """Return the flags that every model gets: precision, memory and batch limits."""
    init, scaling = config.engine_config.model_init_kwargs, config.scaling_config
    sequences, quota = config.deployment_config.max_ongoing_requests, config.engine_config.scheduler.policy
    share = scaling.gpu_memory_utilization
    if 0 < scaling.num_gpus_per_worker < 1:
        share = round(scaling.num_gpus_per_worker * (share or _USUAL_GPU_SHARE), 4)
    return {
        "dtype": init.dtype,
        "trust-remote-code": init.trust_remote_code,
        "quantization": init.quantize and "fp8_per_channel",
        "kv-cache-dtype": init.kv_cache_dtype == "int8" and "int8_per_token_head",
        "gpu-memory-utilization": share,
        "kv-cache-memory-bytes": cache_bytes(config, checkpoint) or None,
        "max-num-seqs": sequences,
        # vLLM's quota counts decoded tokens too, and must hold one for each sequence.
        "max-num-batched-tokens": quota.max_batch_prefill_tokens
        and max(quota.max_batch_prefill_tokens, sequences),
    }


def _generation_flags(config: ModelConfig, checkpoint: Checkpoint, files: ModelFiles) -> Flags:
    """Return a generating model's flags: context, caching, images, speculation and LoRA."""
    engine = config.engine_config
    flags: Flags = {
        "max-model-len": engine.scheduler.policy.max_total_tokens or "auto",  # The longest that fits.
        "no-enable-prefix-caching": not engine.scheduler.prefix_caching,
        "generation-config": "vllm",  # Each request carries all its settings.
        "structured-outputs-config": {"backend": "guidance"},  # Aviary's grammars are llguidance's.
        "max-logprobs": -1,
        "enable-prompt-tokens-details": True,
    }
    if read_vision(checkpoint):
        flags["limit-mm-per-prompt"] = {"image": MAX_IMAGES, "video": 0, "audio": 0}
    else:
        flags["language-model-only"] = True
    if engine.speculation:
        draft = {"model": str(files.draft)} if files.draft else {}
        flags["speculative-config"] = _SPECULATION[engine.speculation.method] | draft
    slots, slot_rank = (engine.max_loras, engine.max_lora_rank) if engine.lora_source else (0, 0)
    if count := len(files.adapters) + slots:  # Adapters are loaded once vLLM runs.
        highest = max(highest_rank(files.adapters), slot_rank)
        flags |= {
            "enable-lora": True,
            "max-lora-rank": next(rank for rank in _LORA_RANKS if rank >= highest),
            "max-loras": max(min(count, _ADAPTERS_IN_A_BATCH), slots),
            "max-cpu-loras": count,
        }
    return flags


def _embedding_flags(config: ModelConfig, checkpoint: Checkpoint) -> Flags:
    """Return the flags that run a model as an embedder, with its checkpoint's pooling."""
    spec = read_embedding_spec(checkpoint)
    return {
        "runner": "pooling",
        "max-model-len": expected_limits(config, checkpoint).context,
        "no-enable-prefix-caching": True,
        "pooler-config": {
            "task": "embed",
            "seq_pooling_type": _POOLING[spec.pooling],
            "use_activation": spec.normalize,
        },
    }


def _placement_flags(config: ModelConfig, role: NodeRole) -> Flags:
    """Return the flags for tensor and pipeline parallelism, and for joining several nodes."""
    scaling = config.scaling_config
    if scaling.num_workers == 1:
        return {}
    flags: Flags = {
        "tensor-parallel-size": scaling.num_workers // scaling.pipeline_stages,
        "pipeline-parallel-size": scaling.pipeline_stages,
        "distributed-executor-backend": "mp",  # Aviary has placed the workers already.
    }
    if role.meeting:
        host, port = role.meeting
        flags |= {"nnodes": role.nodes, "node-rank": role.rank, "master-addr": host, "master-port": port}
    return flags


def _connection_flags(role: NodeRole, socket: Path) -> Flags:
    """Return the flags that Aviary needs to talk to vLLM, which `vllm_args` cannot override."""
    shared: Flags = {"served-model-name": BASE_MODEL, "scheduling-policy": "priority"}
    if role.rank:
        return shared | {"headless": True}
    return shared | {"uds": socket, "enable-scale-out": True, "disable-uvicorn-access-log": True}

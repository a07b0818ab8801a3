"""Starts one rank's part of a model on vLLM."""

import os
from collections.abc import Callable, Mapping
from contextlib import ExitStack
from typing import NamedTuple

from aviary.config.schema import ModelConfig
from aviary.engine.limits import Limits
from aviary.engine.vllm.command import ModelFiles, NodeRole, serve_arguments, serve_environment
from aviary.engine.vllm.engine import VllmEngine
from aviary.engine.vllm.installation import TESTED_RANGE, find_vllm
from aviary.engine.vllm.process import VllmProcess
from aviary.engine.vllm.sizing import expected_limits, weight_bytes
from aviary.engine.vocabulary import Vocabulary
from aviary.modeling.checkpoint import Checkpoint


class VllmRank(NamedTuple):
    """One started rank: its process, limits and weight size."""

    pid: int
    limits: Limits
    weight_bytes: int
    engine: VllmEngine | None = None  # Only rank 0 has one.


class Host(NamedTuple):
    """What a worker offers the vLLM that it starts."""

    environment: Mapping[str, str]
    threads: int
    cleanup: ExitStack
    show: Callable[[str], None]  # Reports the current activity, and raises if the start has been cancelled.
    on_loss: Callable[[str], None]


def start_rank(
    config: ModelConfig, files: ModelFiles, vocabulary: Vocabulary, role: NodeRole | None, host: Host
) -> VllmRank:
    """Start one node's `vllm serve` process if this rank has a `role`. Other ranks only hold their GPUs.

    Return the rank's pid, limits and weight size. Only the first node waits until vLLM is ready, and returns
    an engine too.
    """
    checkpoint = Checkpoint(files.checkpoint)
    idle = VllmRank(os.getpid(), expected_limits(config, checkpoint), weight_bytes(config, checkpoint))
    if not role:
        return idle
    vllm, process = find_vllm(), VllmProcess()
    host.cleanup.callback(process.close)
    host.show(
        activity := f"starting vLLM {vllm.version}" + f" (tested: {TESTED_RANGE})" * (not vllm.is_tested)
    )
    process.start(
        [vllm.command, *serve_arguments(config, files, role, process.socket)],
        serve_environment(config, host.environment, vllm.command, role, host.threads),
    )
    if role.rank:
        process.ended.add_done_callback(lambda ended: host.on_loss(ended.result()))
        return idle._replace(pid=process.pid)
    engine = VllmEngine(config, checkpoint, vocabulary, process, host.on_loss)
    host.cleanup.callback(engine.close)
    engine.start(dict(zip(config.served_ids[1:], files.adapters, strict=True)), lambda: host.show(activity))
    return VllmRank(process.pid, engine.limits, engine.weight_bytes, engine)

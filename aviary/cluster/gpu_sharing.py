"""Gives a cluster's free GPUs to the models whose files do not name a device. Pure."""

import math
from collections.abc import Sequence

from aviary.config.schema import ModelConfig


def _workers(config: ModelConfig) -> int:
    """Return how many workers a model starts with, counting at least one replica."""
    replicas = config.autoscaling.first_replicas
    return config.scaling_config.num_workers * max(replicas, 1)


def assign_gpus(
    configs: Sequence[ModelConfig], running: Sequence[ModelConfig], gpus: float
) -> list[ModelConfig]:
    """Return the configs with `num_gpus_per_worker` chosen for those that do not name a device.

    `gpus` is the cluster's total, of which the `running` models keep their share. Models with several workers
    get a GPU for each, or else run on CPUs. Single-worker models divide the remaining GPUs, at most one each.
    """
    others = {config.model_id: config for config in running}
    shares, held = {}, {}
    for config in configs:
        old = others.pop(config.model_id, None)
        if not config.may_take_gpu:
            shares[config.model_id] = config.scaling_config.num_gpus_per_worker
        elif old and old.scaling_config.num_workers == config.scaling_config.num_workers:
            held[config.model_id] = old.scaling_config.num_gpus_per_worker
            if _workers(old) == _workers(config):  # A rollover stays where it is.
                shares[config.model_id] = held[config.model_id]
    taken = sum(_workers(config) * shares.get(config.model_id, 0) for config in configs)
    taken += sum(_workers(config) * config.scaling_config.num_gpus_per_worker for config in others.values())
    free = math.floor(gpus - taken + 1e-6)
    undecided = [config for config in configs if config.model_id not in shares]
    lone = [config for config in undecided if config.scaling_config.num_workers == 1]
    for config in undecided:
        if config not in lone and _workers(config) <= free:
            shares[config.model_id], free = 1, free - _workers(config)
    if lone and free > 0:
        share = math.floor(1000 / math.ceil(sum(map(_workers, lone)) / free)) / 1000
        shares |= {config.model_id: share for config in lone}
    # More replicas than there are GPUs for are refused later. They must not move a running model to CPUs.
    return [config.on_gpus((held | shares).get(config.model_id, 0)) for config in configs]

"""Sizes a group of pods for a model."""

import math
import re
from collections import Counter
from dataclasses import dataclass
from hashlib import sha256

from aviary.config.schema import ModelConfig, ScalingConfig
from aviary.deploy.options import Options
from aviary.errors import SetupError

HEAD_RESOURCE = "aviary-head"
_GIB = 1 << 30
_POD_GIB = 2  # Ray's processes, a proxy, a replica and /dev/shm.
_PROCESS_GIB = 1.5
# A pod's memory per byte of weights: loading takes more than running, and the KV cache takes the rest.
_HEADROOM = 1.5
_GPU_WORKER_GIB = 12
_LOGS_GIB = 4
_GPU_GIB = 40  # The weights that a GPU is taken to hold, if the checkpoint cannot be read.
_MAX_GPUS_PER_NODE = 8
# Serve bounds the replicas, and so the pods. A group's own ceiling goes in steps of so many replicas, since a
# new one means a new cluster.
_CEILING_STEP = 64
_RESOURCE_NAME = re.compile(r"[\w.:/-]+", re.ASCII)  # KubeRay puts it into a shell command.


@dataclass(frozen=True, slots=True, kw_only=True)
class PodGroup:
    name: str
    config: ModelConfig  # With the resources that pin it to this group's pods.
    cpus: int
    gpus: int
    hosts: int  # Pods that come and go together, as a TPU slice's do.
    memory_gib: int
    disk_gib: int
    notes: tuple[str, ...]
    resources: dict[str, int]
    min_pods: int
    initial_pods: int
    max_pods: int

    @property
    def has_spare(self) -> bool:
        """Whether the model can still answer after losing any one pod."""
        return min(self.min_pods, self.config.autoscaling.min_replicas) > 1


def plan_group(config: ModelConfig, options: Options) -> PodGroup:
    """Size the KubeRay worker group for a model: each pod's resources, and how many pods."""
    name = _group_name(config.model_id)
    config = _tied_to(name, config, gpu=options.gpu and config.may_take_gpu)
    scaling, deployment = config.scaling_config, config.deployment_config
    replicas, actor = config.autoscaling, deployment.ray_actor_options
    max_replicas = 2 * replicas.most_replicas  # A rollover runs two versions at once.
    workers = _workers_per_pod(scaling, max_replicas)
    actors = math.ceil(workers / scaling.num_workers)

    needs: Counter[str] = Counter()
    for_prefill = scaling.prefill.num_cpus_per_worker if scaling.prefill else None
    for_worker = {
        "CPU": max(scaling.num_cpus_per_worker or options.cpus, for_prefill or 0),
        "GPU": scaling.num_gpus_per_worker,
    }
    for_actor = {"CPU": actor.num_cpus, "GPU": actor.num_gpus, "memory": (actor.memory or 0) / _GIB}
    for_worker["memory"] = options.memory_gib or _worker_gib(config)
    if actor.accelerator_type:
        for_actor[f"accelerator_type:{actor.accelerator_type}"] = 0.001
    for count, bundle in (
        (workers, for_worker | scaling.resources_per_worker),
        (actors, for_actor | actor.resources),
    ):
        needs.update({key: count * amount for key, amount in bundle.items()})
    whole = {key: math.ceil(round(amount, 6)) for key, amount in needs.items() if amount}
    whole.pop(HEAD_RESOURCE, None)
    if odd := [key for key in whole if not _RESOURCE_NAME.fullmatch(key)]:
        raise SetupError(
            f"{config.model_id}: rename the resource {odd[0]!r}, with only letters, digits and . : / _ -"
        )

    hosts, groups = scaling.tpu.hosts if scaling.tpu else 1, scaling.groups
    max_groups = 1 + (scaling.prefill.most_replicas if scaling.prefill else 0)
    weights_gib, notes = _weights_gib(config, options)

    def pods(count: int, groups: int = groups) -> int:
        """Return how many pods, or TPU slices, hold `count` replicas of `groups` worker groups each."""
        return math.ceil(count * groups * scaling.num_workers / (workers * hosts))

    return PodGroup(
        name=name,
        config=config,
        cpus=whole.pop("CPU"),
        gpus=whole.pop("GPU", 0),
        hosts=hosts,
        memory_gib=whole.pop("memory") + _POD_GIB,
        disk_gib=_LOGS_GIB + math.ceil(weights_gib),
        notes=notes,
        resources=whole,
        min_pods=pods(replicas.min_replicas),
        initial_pods=pods(replicas.first_replicas),
        max_pods=pods(math.ceil(max_replicas / _CEILING_STEP) * _CEILING_STEP, max_groups),
    )


def _group_name(model_id: str) -> str:
    """Return a DNS label for a model's group.

    It depends on no other model, since KubeRay replaces the cluster when a group is renamed.
    """
    words = re.findall("[a-z0-9]+", model_id.rpartition("/")[2].lower())
    return f"{'-'.join(words)[:24].rstrip('-') or 'model'}-{sha256(model_id.encode()).hexdigest()[:6]}"


def replica_resource(group: str) -> str:
    """Return the name of the Ray resource that places a replica in a group's pods."""
    return f"{group}-replica"


def _tied_to(group: str, config: ModelConfig, *, gpu: bool) -> ModelConfig:
    """Return the config with custom Ray resources that pin its workers and replicas to a group's pods.

    Otherwise Ray would put a worker wherever its memory fits, and a busy model would never get a new pod. It
    would put a replica anywhere at all, and the autoscaler could never remove that pod. A replica that spans
    pods goes on the head instead. `gpu` sets the default of `num_gpus_per_worker`.
    """
    file = config.model_dump(exclude_unset=True)
    scaling = file.setdefault("scaling_config", {})
    scaling.setdefault("resources_per_worker", {})[group] = 1.0
    scaling.setdefault("num_gpus_per_worker", float(gpu))  # The default follows the pods that are up.
    actor = file.setdefault("deployment_config", {}).setdefault("ray_actor_options", {})
    # A replica that spans pods runs on the head. In its own pods it would leave room for its successor, which
    # would then keep one of them from being removed.
    spans_pods = _workers_per_pod(config.scaling_config, 1) < config.scaling_config.num_workers
    asks_for_nothing = not any(value for key, value in actor.items() if key != "runtime_env")
    home = {HEAD_RESOURCE: 0.001} if spans_pods and asks_for_nothing else {replica_resource(group): 1.0}
    actor["resources"] = actor.get("resources", {}) | home
    return ModelConfig.model_validate(file)


def _workers_per_pod(scaling: ScalingConfig, max_replicas: int) -> int:
    """Return how many of a model's workers share one pod, by their GPU share and placement strategy.

    With a fractional GPU, replicas share a pod, and `max_replicas` caps how many.
    """
    if scaling.tpu:
        return 1
    if 0 < (share := scaling.num_gpus_per_worker) < 1:  # Kubernetes hands out whole GPUs.
        return min(math.floor(round(1 / share, 6)), max_replicas)
    if scaling.placement_strategy == "STRICT_PACK":
        return scaling.num_workers
    if scaling.placement_strategy == "PACK":
        stage = scaling.num_workers // scaling.pipeline_stages
        return max(count for count in range(1, _MAX_GPUS_PER_NODE + 1) if stage % count == 0)
    return 1


def _worker_gib(config: ModelConfig) -> float:
    """Estimate one worker's host memory in GiB: a fixed amount with a GPU, or else from its checkpoint."""
    if config.scaling_config.num_gpus_per_worker:
        return _GPU_WORKER_GIB
    from aviary.engine.footprint import estimate_footprint

    try:
        return max(estimate_footprint(config).worker_bytes) * _HEADROOM / _GIB + _PROCESS_GIB
    except SetupError as error:
        raise SetupError(f"{error}\nTo size its pods without the checkpoint, pass --memory-gib.") from None


def _weights_gib(config: ModelConfig, options: Options) -> tuple[float, tuple[str, ...]]:
    """Return the GiB of disk that each pod needs for weights, and any notes for the user.

    Unless the options say, it is twice the checkpoint's size, for the download and a converted copy. It is 0
    if the weights are on a PersistentVolumeClaim.
    """
    scaling = config.scaling_config
    if options.weights_claim or options.disk_gib:
        return 0 if options.weights_claim else options.disk_gib or 0, ()
    if options.memory_gib and not scaling.num_gpus_per_worker:
        return 2 * options.memory_gib * scaling.num_workers, ()
    from aviary.engine.footprint import estimate_footprint

    engine = config.engine_config
    as_published = {"model_init_kwargs": engine.model_init_kwargs.model_copy(update={"quantize": None})}
    try:
        sizes = estimate_footprint(
            ModelConfig(engine_config=engine.model_copy(update=as_published))
        ).worker_bytes
    except SetupError:
        guess = _GPU_GIB * scaling.num_workers
        return guess, (
            f"{config.model_id}: its checkpoint cannot be read here, so each pod asks for {guess} GiB "
            "of disk. --disk-gib sets that.",
        )
    return 2 * sum(sizes) / _GIB, ()

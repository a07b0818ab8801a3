"""Checks models against their checkpoints and a cluster, in seconds and without the weights."""

from collections.abc import Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, field, replace

from aviary.cluster.capacity import Capacity
from aviary.cluster.environment import overridden, read_credentials
from aviary.cluster.gpu_sharing import assign_gpus
from aviary.cluster.runners import choose_runner, footprint_on_its_runner
from aviary.cluster.upstream_keys import remote_version
from aviary.cluster.version import ModelVersion
from aviary.config.schema import ModelConfig
from aviary.engine.footprint import Footprint
from aviary.errors import SetupError
from aviary.kernels.select import torch_has_cuda
from aviary.weights.fetch import Commits


@dataclass(frozen=True, slots=True)
class Preflight:
    versions: list[ModelVersion]
    notes: list[str]
    runner_reasons: dict[str, str] = field(default_factory=dict)  # Why each model's runner was chosen.


def check_models(
    configs: Sequence[ModelConfig],
    capacity: Capacity,
    running: Sequence[ModelVersion] = (),
    commits: Mapping[str, Commits] | None = None,
    *,
    strict: bool = True,
    upstream_keys: Mapping[str, str] | None = None,
) -> Preflight:
    """Choose each model's device and runner (torch, JAX or vLLM), estimate its memory, and check the fit.

    Return the resolved models, with notes for the operator. Raise NoRoom unless all fit beside `running`, and
    SetupError if a checkpoint cannot be read; unless `strict`, that is only a note for a model that starts
    with no replicas. `commits` has Hub commits to keep, by model, and `upstream_keys` has remote models' API
    keys, by variable name.
    """
    remote = [remote_version(config, running, upstream_keys) for config in configs if config.is_remote]
    replaced = {version.config.model_id for version in remote}
    staying = [version for version in running if version.config.model_id not in replaced]
    local = [config for config in configs if not config.is_remote]
    found = _check_local_models(local, capacity, staying, commits, strict) if local else Preflight([], [])
    versions = {version.config.model_id: version for version in (*remote, *found.versions)}
    return replace(found, versions=[versions[config.model_id] for config in configs])


def _check_local_models(
    configs: Sequence[ModelConfig],
    capacity: Capacity,
    running: Sequence[ModelVersion],
    commits: Mapping[str, Commits] | None,
    strict: bool,
) -> Preflight:
    """Choose each non-remote model's device and runner, estimate its memory, and check that it fits.

    Return the resolved models with notes, or raise NoRoom or SetupError. The arguments are `check_models`'s.
    """
    versions: list[ModelVersion] = []
    notes: list[str] = []
    problems: list[str] = []
    known: dict[tuple[str, ...], Footprint] = {}
    reasons: dict[str, str] = {}
    gpus = sum(node.get("GPU", 0) for node in capacity.nodes)
    is_only_machine = len(capacity.nodes) == 1 and not (capacity.addable or capacity.can_grow)
    # Whether a model can use a GPU depends on the runner that it would have there.
    usable = [each.on_gpus(0) if gpus and _lacks_cuda(each) else each for each in configs]
    placed = assign_gpus(usable, [version.config for version in running], gpus)
    for given, able, config in zip(configs, usable, placed, strict=True):
        has_gpu = bool(config.scaling_config.num_gpus_per_worker)
        if gpus and given.may_take_gpu and not has_gpu:
            cause = "too few GPUs are free" if able is given else "this build of torch has no CUDA"
            notes.append(f"{config.model_id} runs on CPUs, because {cause}.")
        footprint, held = None, (commits or {}).get(config.model_id, {})
        with overridden(config.engine_config.env_vars):
            credentials = read_credentials()
            try:
                choice = choose_runner(config, has_gpu=has_gpu, is_only_machine=is_only_machine)
                config, reasons[config.model_id] = choice.apply(config), choice.reason
                notes += [f"{config.model_id}: {line}." for line in choice.notes]
                # Many models may be one checkpoint under different names.
                alike = (
                    config.model_dump_json(exclude={"engine_config": {"model_id"}}),
                    config.engine_config.source,
                    *held.values(),
                )
                footprint = known[alike] = known.get(alike) or footprint_on_its_runner(config, commits=held)
            except SetupError as error:
                message = (
                    str(error) if str(error).startswith(config.model_id) else f"{config.model_id}: {error}"
                )
                (problems if strict or config.autoscaling.first_replicas else notes).append(message)
        if footprint and footprint.missing_extra:
            notes.append(f"{config.model_id} lacks {', '.join(footprint.lacks)}. {footprint.missing_extra}")
        versions.append(ModelVersion(config=config, footprint=footprint, credentials=credentials))
    if problems:
        raise SetupError("\n".join(problems))
    replaced = {config.model_id for config in configs}
    together = [version for version in running if version.config.model_id not in replaced] + versions
    warm = [version.demand() for version in together if version.demand().replicas]
    cold = [version.demand(1) for version in versions if not version.demand().replicas]
    # Models that scale to zero can take turns, so each needs room only beside those that do not.
    waits = [capacity.check(demands) for demands in [warm, *([*warm, demand] for demand in cold)]]
    return Preflight(versions, notes + list(dict.fromkeys(filter(None, waits))), reasons)


def _lacks_cuda(config: ModelConfig) -> bool:
    """Tell whether a model that may take a GPU would run there on a torch that cannot use it."""
    if not config.may_take_gpu or torch_has_cuda():
        return False
    # The caller hits the error again, and reports it.
    with overridden(config.engine_config.env_vars), suppress(SetupError):
        return choose_runner(config, has_gpu=True).runner != "vllm"
    return config.engine_config.runner != "vllm"

"""Checks models against their checkpoints and a cluster, in seconds and without the weights."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass

from aviary.cluster.capacity import Capacity
from aviary.cluster.environment import overridden, read_credentials
from aviary.cluster.gpu_sharing import assign_gpus
from aviary.cluster.version import ModelVersion
from aviary.config.schema import ModelConfig
from aviary.engine.footprint import Footprint, estimate_footprint
from aviary.errors import SetupError
from aviary.kernels.select import torch_has_cuda
from aviary.weights.fetch import Commits


@dataclass(frozen=True, slots=True)
class Preflight:
    versions: list[ModelVersion]
    notes: list[str]


def check_models(
    configs: Sequence[ModelConfig],
    capacity: Capacity,
    running: Sequence[ModelVersion] = (),
    commits: Mapping[str, Commits] | None = None,
    *,
    strict: bool = True,
) -> Preflight:
    """Unless `strict`, an unreadable model that starts cold is only noted: it must not hold up the rest.

    `commits` has those that a model's version found earlier, which it keeps.
    """
    versions: list[ModelVersion] = []
    notes: list[str] = []
    problems: list[str] = []
    known: dict[tuple[str, ...], Footprint] = {}
    gpus = sum(node.get("GPU", 0) for node in capacity.nodes)
    placed = assign_gpus(configs, [version.config for version in running], gpus if torch_has_cuda() else 0)
    for given, config in zip(configs, placed, strict=True):
        if gpus and given.may_take_gpu and not config.scaling_config.num_gpus_per_worker:
            cause = "too few GPUs are free" if torch_has_cuda() else "this build of torch has no CUDA"
            notes.append(f"{config.model_id} runs on CPUs, because {cause}.")
        footprint, held = None, (commits or {}).get(config.model_id, {})
        with overridden(config.engine_config.env_vars):
            credentials = read_credentials()
            try:
                # Many models may be one checkpoint under different names.
                alike = (
                    config.model_dump_json(exclude={"engine_config": {"model_id"}}),
                    config.engine_config.source,
                    *held.values(),
                )
                footprint = known[alike] = known.get(alike) or estimate_footprint(config, commits=held)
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
    return Preflight(versions, notes + list(dict.fromkeys(filter(None, waits))))

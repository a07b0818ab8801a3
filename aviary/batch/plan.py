"""Fits a job's engines to a cluster."""

from collections.abc import Callable

from aviary.cluster.capacity import Capacity
from aviary.cluster.placement import Demand, Resources, find_shortfall
from aviary.cluster.preflight import check_models
from aviary.cluster.version import ModelVersion
from aviary.config.schema import ModelConfig
from aviary.errors import SetupError

_SERVING_ONLY = {"autoscaling_config", "ray_actor_options", "on_demand"}
_ONE_THREAD = 0.01  # A worker that reserves this fraction of a CPU runs one thread.


def plan_version(
    config: ModelConfig, capacity: Capacity, instances: int, note: Callable[[str], None]
) -> ModelVersion:
    """Check that `instances` copies of a model fit the cluster, and return it with runner and size resolved.

    Serving-only settings, such as autoscaling, are dropped. Raise SetupError if the copies do not fit. `note`
    gets messages for the user.
    """
    settings = config.deployment_config
    settings = type(settings)(**settings.model_dump(exclude=_SERVING_ONLY, exclude_unset=True))
    preflight = check_models([config.model_copy(update={"deployment_config": settings})], capacity)
    [version] = preflight.versions
    try:
        capacity.check([version.demand(instances)])
    except SetupError as error:
        key = "deployment_config.autoscaling_config.min_replicas"
        raise SetupError(str(error).replace(key, "the number of instances")) from None
    for line in preflight.notes:
        note(f"Note: {line}")
    return version


def share_cores(version: ModelVersion, nodes: list[Resources], instances: int) -> ModelConfig:
    """Return the config with the most CPUs for each worker at which all instances still fit.

    Left to itself, each engine would start a thread on every core of its node. The config is unchanged for
    one instance, for GPU workers, if it sets their CPUs, or if nothing fits.
    """
    config, scaling = version.config, version.config.scaling_config
    if instances == 1 or scaling.num_gpus_per_worker or scaling.num_cpus_per_worker is not None:
        return config
    max_cores = int(max((node.get("CPU", 0) for node in nodes), default=0))
    for cores in [*range(max_cores, 0, -1), _ONE_THREAD]:
        shared = config.model_copy(
            update={"scaling_config": scaling.model_copy(update={"num_cpus_per_worker": cores})}
        )
        if not find_shortfall([Demand(shared, version.footprint, instances)], nodes):
            return shared
    return config

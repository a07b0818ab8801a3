"""Translates Ray Serve's settings and Ray's resources from their spellings in older files."""

from aviary.config.dialects.translation import Translation

AUTOSCALING = "deployment_config.autoscaling_config"
RUNNING = "deployment_config.max_ongoing_requests"
GPUS = "scaling_config.num_gpus_per_worker"
WORKER_RESOURCES = "scaling_config.resources_per_worker"

_MAX_RUNNING = 4096
_HAND_MADE = "accelerator_type_"
# Ray labels an A100 the same whatever its memory.
_RAY_NAMES = {"a10": "A10G", "a100": "A100", "h100": "H100", "l4": "L4", "t4": "T4", "v100": "V100"}


def accelerator_resource(name: str) -> dict[str, float]:
    """Return the Ray resource request that selects nodes with the named GPU type."""
    return {f"accelerator_type:{name}": 0.001}


def translate_autoscaling(file: Translation) -> None:
    """Rename Serve's older autoscaling keys, and drop or refuse those that do not apply."""
    file.move(
        f"{AUTOSCALING}.target_num_ongoing_requests_per_replica", f"{AUTOSCALING}.target_ongoing_requests"
    )
    for way in ("up", "down"):
        file.move(f"{AUTOSCALING}.{way}scale_smoothing_factor", f"{AUTOSCALING}.{way}scaling_factor")
    smoothing = f"{AUTOSCALING}.smoothing_factor"
    factors = [f"{AUTOSCALING}.{way}scaling_factor" for way in ("up", "down")]
    if file.has(smoothing) and (unset := [key for key in factors if not file.has(key)]):
        file.replace(smoothing, dict.fromkeys(unset, file.get(smoothing)))
    file.drop(smoothing)
    file.drop(f"{AUTOSCALING}.metrics_interval_s", "load is reported every second")
    file.refuse_if_set(f"{AUTOSCALING}.aggregation_function", "load is averaged", ["mean"])
    file.refuse_if_set(f"{AUTOSCALING}.policy", "Serve's default policy is used")


def limit_running(file: Translation, *keys: str) -> None:
    """Replace `keys`, which all capped running requests, by max_ongoing_requests.

    It becomes the lowest of them and its own value, and at most 4096.
    """
    caps = {key: cap for key in (RUNNING, *keys) if (cap := file.read(key, int)) is not None}
    lowest = min(caps, key=caps.__getitem__, default=RUNNING)
    for key in caps:
        if key != lowest:
            file.drop(key, f"{lowest.rpartition('.')[2]} is no higher")
    if caps.get(lowest, 0) > _MAX_RUNNING:
        file.replace(lowest, {RUNNING: _MAX_RUNNING}, "the most that a replica runs")
    elif lowest != RUNNING:
        file.move(lowest, RUNNING)


def translate_hand_made_resources(file: Translation) -> None:
    """Replace custom resources such as accelerator_type_a10 by Ray's own GPU labels, or drop them.

    Only the old cluster files declared those resources.
    """
    coordinator = "deployment_config.ray_actor_options.resources"
    for name in [name for name in file.section(coordinator) if name.startswith(_HAND_MADE)]:
        file.drop(f"{coordinator}.{name}", "this process holds no weights")
    resources = file.section(WORKER_RESOURCES)
    for name in [name for name in resources if name.startswith(_HAND_MADE)]:
        key, kind = f"{WORKER_RESOURCES}.{name}", name.removeprefix(_HAND_MADE).partition("_")[0]
        if kind == "cpu" or not resources[name] or file.read(GPUS, float) == 0:
            file.drop(key, "it asks for no GPU")
        elif kind in _RAY_NAMES:
            [(label, amount)] = accelerator_resource(_RAY_NAMES[kind]).items()
            file.replace(key, {f"{WORKER_RESOURCES}.{label}": amount}, "Ray's own label for this GPU")

"""Generates the Helm chart's base objects and values from `aviary deploy kuberay`'s plan.

The chart decides nothing about Ray's pods. It loads a base, and lays its values over that.
"""

from collections.abc import Sequence
from dataclasses import replace

from aviary.config.schema import ModelConfig
from aviary.deploy import pods
from aviary.deploy.groups import PodGroup, plan_group
from aviary.deploy.kuberay import Manifest, Plan, build_objects, plan_service, to_yaml
from aviary.deploy.options import Options
from aviary.deploy.pods import Spec
from aviary.errors import SetupError

# The chart replaces the names that begin with `release-name`.
_PLACEHOLDERS = Options(
    name="release-name",
    image="release-name-image",
    gpu_image="release-name-image",
    gpu=False,
    cpus=4,
    memory_gib=4,
    weights_claim=None,
    state=None,
)
_WITH_BUCKET = replace(_PLACEHOLDERS, state="s3://release-name-bucket")
_WITH_REDIS = replace(_WITH_BUCKET, redis="release-name-redis:6379")
BASES = {
    "volume": _PLACEHOLDERS,
    "bucket": _WITH_BUCKET,
    "redis": _WITH_REDIS,
    "redis-tls": replace(_WITH_REDIS, tls_secret="release-name-tls"),
}


def write_base(name: str) -> str:
    """Return the YAML of the default Kubernetes objects that the Helm chart lays its values over.

    `name` picks a variant in BASES, by where the state is kept and whether there is Redis or TLS.
    """
    header = "# `make generated` writes this file from aviary/deploy/helm.py.\n"
    return header + to_yaml({"objects": build_objects(Plan([_default_group()]), BASES[name])})


def write_values(configs: Sequence[ModelConfig], options: Options) -> Manifest:
    """Return the Helm values that serve these models, as YAML, with notes for the operator.

    With them, the chart renders the same objects as `write_manifest`.
    """
    if options.state and not options.state.startswith("s3://"):
        raise SetupError("With --helm-values, --state must be an s3:// URI. Leave it out for a claim.")
    plan, notes = plan_service(configs, options)
    groups, default = plan.groups, _default_group()
    drain_s, worker = plan.drain_s, pods.worker_spec(default, options)
    ray: Spec = {
        "redis": options.redis or "",
        "deletionDelaySeconds": drain_s,
        "head": _overlay(pods.head_spec(1, options), pods.head_spec(len(groups), options)),
        "routers": _overlay(
            pods.router_spec(pods.drain_s(default.config), options), pods.router_spec(drain_s, options)
        ),
        "workerGroups": [_group_values(group, worker, options) for group in groups],
    }
    values = {
        "mode": "ray",
        "nameOverride": options.name,
        "image": options.image,
        "models": plan.model_files,
        "state": {"bucket": options.state or ""},
        "weightsClaim": options.weights_claim or "",
        "secrets": {"tls": options.tls_secret or ""},
        "networkPolicy": {"clientNamespaces": list(options.client_namespaces)},
        "ray": ray,
    }
    return Manifest("# Printed by `aviary deploy kuberay --helm-values`.\n" + to_yaml(values), notes)


def _default_group() -> PodGroup:
    """Return the placeholder worker group that the Helm chart copies for each model's real one.

    It has two pods, so that it gets a disruption budget for the chart to copy too.
    """
    file = {
        "engine_config": {"model_id": "release-name-model"},
        "deployment_config": {"autoscaling_config": {"min_replicas": 2}},
    }
    return replace(plan_group(ModelConfig.model_validate(file), _PLACEHOLDERS), name="default", resources={})


def _group_values(group: PodGroup, base: Spec, options: Options) -> Spec:
    """Return the chart's `workerGroups` entry for a group: its size, and how it differs from `base`."""
    spec = pods.worker_spec(group, options)
    required = {key: spec[key] for key in ("groupName", "replicas", "minReplicas", "maxReplicas")}
    return required | {"disruptionBudget": group.has_spare} | _overlay(base, spec)


def _overlay(base: Spec, group: Spec) -> Spec:
    """Return the Helm overrides that turn the KubeRay group spec `base` into `group`.

    Differences in the pod's spec and in its container go under the keys `pod` and `container`.
    """
    base_pod, pod = base["template"]["spec"], group["template"]["spec"]
    parts = {
        "pod": _changes(base_pod, pod, "containers"),
        "container": _changes(base_pod["containers"][0], pod["containers"][0]),
    }
    return _changes(base, group, "template") | {name: part for name, part in parts.items() if part}


def _changes(base: Spec, changed: Spec, but: str = "") -> Spec:
    """Return the fields of `changed` that differ from `base`, except the one named `but`."""
    return {key: value for key, value in changed.items() if key != but and value != base.get(key)}

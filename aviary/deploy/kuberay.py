"""A KubeRay RayService for a set of models, with its state, disruption budgets and network policy."""

import re
from collections.abc import Iterator, Sequence
from importlib.metadata import version
from pathlib import Path
from typing import Any, NamedTuple

import yaml

from aviary.cluster.environment import SOURCE_SECRETS
from aviary.config.schema import ModelConfig
from aviary.deploy import pods
from aviary.deploy.groups import HEAD_RESOURCE, PodGroup, plan_group, replica_resource
from aviary.deploy.options import Options
from aviary.deploy.pods import Spec
from aviary.errors import SetupError

_STATE_SIZE = "10Gi"


class Manifest(NamedTuple):
    text: str
    notes: list[str]


class Plan(NamedTuple):
    groups: Sequence[PodGroup]
    remote: Sequence[ModelConfig] = ()  # They need no pods.

    @property
    def configs(self) -> list[ModelConfig]:
        return [*(group.config for group in self.groups), *self.remote]

    @property
    def model_files(self) -> list[Spec]:
        """Each model's config as JSON, with only the keys that were set."""
        return [config.model_dump(mode="json", exclude_unset=True) for config in self.configs]

    @property
    def drain_s(self) -> int:
        """The longest graceful shutdown timeout of any model, in seconds."""
        return max(map(pods.drain_s, self.configs))


def write_manifest(configs: Sequence[ModelConfig], options: Options) -> Manifest:
    """Return the YAML of all Kubernetes objects that serve the models, and notes for the operator."""
    plan, notes = plan_service(configs, options)
    header = (
        f"# Printed by `aviary deploy kuberay`. It needs the Secrets {options.name}-ray-token and "
        f"{options.name}-api-keys:\n# see docs/guides/kubernetes.md.\n"
    )
    return Manifest(header + to_yaml(*build_objects(plan, options)), notes)


def plan_service(configs: Sequence[ModelConfig], options: Options) -> tuple[Plan, list[str]]:
    """Size a group of pods for each model that needs one. Also return notes for the operator."""
    for config in configs:
        _refuse_secrets(config, options)
    groups = [plan_group(config, options) for config in configs if not config.is_remote]
    remote = [config for config in configs if config.is_remote]
    notes = [note for group in groups for note in _notes(group, options)]
    variables = dict.fromkeys(filter(None, (config.remote.api_key_env for config in remote)))
    notes += [f"Put {variable} into the Secret {options.name}-credentials." for variable in variables]
    return Plan(groups, remote), notes


def build_objects(plan: Plan, options: Options) -> list[Spec]:
    """Return the Kubernetes objects of a service, the RayService first."""
    objects = [_object("ray.io/v1", "RayService", _ray_service(plan, options), options)]
    if not options.state:
        claim = {"accessModes": ["ReadWriteOnce"], "resources": {"requests": {"storage": _STATE_SIZE}}}
        objects.append(_object("v1", "PersistentVolumeClaim", claim, options, "-state"))
    if options.redis:
        objects.append(_object("v1", "Service", _router_service(options), options, "-api"))
        objects.append(_disruption_budget(pods.ROUTER_GROUP, options))
    objects += [_disruption_budget(group.name, options) for group in plan.groups if group.has_spare]
    return [*objects, _object("networking.k8s.io/v1", "NetworkPolicy", _network_policy(options), options)]


def _object(api: str, kind: str, spec: Spec, options: Options, suffix: str = "") -> Spec:
    """Return a Kubernetes object with the service's labels, and its name plus `suffix`."""
    metadata = {"name": options.name + suffix, "labels": pods.labels(options)}
    return {"apiVersion": api, "kind": kind, "metadata": metadata, "spec": spec}


def _ray_service(plan: Plan, options: Options) -> Spec:
    """Return the RayService's spec: the cluster's groups of pods, and the Serve config."""
    groups, drain_s = plan.groups, plan.drain_s
    cluster: Spec = {
        "rayVersion": version("ray"),
        "authOptions": {"mode": "token", "secretName": f"{options.name}-ray-token"},
        "enableInTreeAutoscaling": True,
        "autoscalerOptions": {"version": "v2", "securityContext": pods.CONTAINER_SECURITY},
        "headGroupSpec": pods.head_spec(len(groups), options),
        "workerGroupSpecs": [pods.worker_spec(group, options) for group in groups],
    }
    if options.redis:
        password = {"name": f"{options.name}-credentials", "key": "REDIS_PASSWORD", "optional": True}
        cluster["gcsFaultToleranceOptions"] = {
            "redisAddress": options.redis,
            "redisPassword": {"valueFrom": {"secretKeyRef": password}},
        }
        # It comes first, since KubeRay adds a group without a new cluster only at the end of the list.
        cluster["workerGroupSpecs"].insert(0, pods.router_spec(drain_s, options))
    return {
        "serveConfigV2": to_yaml(_serve_config(plan, options)),
        # After an upgrade, the old cluster stays this long for its streams.
        "rayClusterDeletionDelaySeconds": drain_s,
        "rayClusterConfig": cluster,
    }


def _serve_config(plan: Plan, options: Options) -> Spec:
    """Return the Serve config that runs Aviary's application with the plan's models."""
    # KubeRay never submits a failed app again.
    arguments: Spec = {"models": plan.model_files, "log_format": "json", "keep_trying": True}
    if options.state:
        arguments["state"] = options.state
    if options.redis:
        arguments |= {
            "routers": pods.ROUTERS,
            "router_nodes": pods.ROUTER_RESOURCE,
            "direct_port": pods.ROUTER_PORT,
        }
    if options.tls_secret:
        arguments |= {"tls_cert": f"{pods.TLS_FOLDER}/tls.crt", "tls_key": f"{pods.TLS_FOLDER}/tls.key"}
    application = {
        "name": "aviary",
        "route_prefix": "/",
        "import_path": "aviary.backend:router_application",
        "args": arguments,
    }
    return {
        "http_options": {"host": "0.0.0.0", "port": pods.API_PORT},
        "logging_config": {"enable_access_log": False},
        "applications": [application],
    }


def _router_service(options: Options) -> Spec:
    """Return the spec of the Kubernetes Service that leads straight to the router pods."""
    port = {"name": "serve", "port": pods.API_PORT, "targetPort": pods.ROUTER_PORT}
    return {"selector": pods.selector(options, pods.ROUTER_GROUP), "ports": [port]}


def _disruption_budget(group: str, options: Options) -> Spec:
    """Return a PodDisruptionBudget that keeps at least one pod of a worker group available.

    Use it only for a group of several pods: with one, it would block every node drain. So would
    `maxUnavailable`, since a RayCluster has no scale that Kubernetes can read.
    """
    budget = {
        "selector": {"matchLabels": pods.selector(options, group)},
        "minAvailable": 1,
        "unhealthyPodEvictionPolicy": "AlwaysAllow",
    }
    return _object("policy/v1", "PodDisruptionBudget", budget, options, f"-{group}")


def _network_policy(options: Options) -> Spec:
    """Return the spec of the NetworkPolicy that limits ingress to the service's pods.

    The API is open to its own namespace and the named ones, and Ray's ports to its own pods. KubeRay's
    operator may reach the dashboard and the proxy.
    """
    own = {"matchLabels": pods.labels(options)}
    operator = {"matchLabels": {"app.kubernetes.io/component": "kuberay-operator"}}
    named = [
        {"namespaceSelector": {"matchLabels": {"kubernetes.io/metadata.name": name}}}
        for name in options.client_namespaces
    ]
    # Serve's proxy has no TLS.
    ports = ([] if options.tls_secret else [pods.API_PORT]) + ([pods.ROUTER_PORT] if options.redis else [])
    return {
        "podSelector": own,
        "policyTypes": ["Ingress"],
        "ingress": [
            {"from": [{"podSelector": {}}, *named], "ports": [{"port": port} for port in ports]},
            {"from": [{"podSelector": own}]},
            {
                "from": [{"namespaceSelector": {}, "podSelector": operator}],
                "ports": [{"port": pods.DASHBOARD_PORT}, {"port": pods.API_PORT}],  # It probes the proxy.
            },
        ],
    }


def _variables(config: ModelConfig) -> set[str]:
    """Return the names of the non-empty environment variables that a model's runtime_envs set."""
    holders = (config.engine_config, config.deployment_config.ray_actor_options)
    return {
        name for each in holders for name, text in (each.runtime_env.get("env_vars") or {}).items() if text
    }


def _refuse_secrets(config: ModelConfig, options: Options) -> None:
    """Raise SetupError if a model's env_vars would put a secret into the manifest."""
    if secrets := sorted(_variables(config) & SOURCE_SECRETS):
        raise SetupError(
            f"{config.model_id}: runtime_env.env_vars.{secrets[0]} is a secret, and a manifest is plain "
            f"text. Move it to the Secret {options.name}-credentials."
        )


def _notes(group: PodGroup, options: Options) -> Iterator[str]:
    """Yield what the operator must know or do about a group, such as folders that its pods need."""
    engine = group.config.engine_config
    yield from group.notes
    if options.redis and HEAD_RESOURCE in group.config.deployment_config.ray_actor_options.resources:
        yield (
            f"{engine.model_id}: a replica that spans pods runs on the head, and is lost with it. "
            "Set ray_actor_options.num_cpus to keep it in its own pods."
        )
    for part in filter(None, (engine, engine.draft, *engine.lora_adapters)):
        if Path(part.source).is_absolute() and not part.s3_mirror_config:
            yield f"{engine.model_id}: the folder {part.source} must be at that path in every pod."
    if engine.lora_source and Path(engine.lora_source).is_absolute():
        yield f"{engine.model_id}: the folder {engine.lora_source} must be at that path in every pod."
    if variables := sorted(_variables(group.config)):
        yield f"{engine.model_id}: the manifest shows the values of {', '.join(variables)}."
    if custom := sorted(group.resources.keys() - {group.name, replica_resource(group.name)}):
        yield (
            f"{engine.model_id}: its pods claim to have {', '.join(custom)}. "
            f"Give the group {group.name} a nodeSelector that makes it so."
        )


class _Dumper(yaml.SafeDumper):
    def ignore_aliases(self, data: Any) -> bool:
        """Write repeated objects out in full, without YAML anchors."""
        return True


def _represent_text(dumper: yaml.SafeDumper, text: str) -> yaml.Node:
    """Write a string to YAML, quoting words such as `y` and `1e3` that Kubernetes would not read as text."""
    is_ambiguous = re.fullmatch(r"[yYnN]|[-+.\d][-+.\d_eE]*|0[oO]\d+", text)
    style = "|" if "\n" in text else "'" if is_ambiguous else None
    return dumper.represent_scalar("tag:yaml.org,2002:str", text, style)


_Dumper.add_representer(str, _represent_text)


def to_yaml(*documents: Spec) -> str:
    return yaml.dump_all(documents, Dumper=_Dumper, sort_keys=False, width=1 << 20)

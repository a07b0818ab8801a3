"""A KubeRay RayService for a set of models, with its disruption budget and network policy."""

import math
import re
from collections.abc import Iterator, Sequence
from importlib.metadata import version
from pathlib import Path
from typing import Any, NamedTuple

import yaml

from aviary.config.schema import HUB_TOKENS, ModelConfig
from aviary.deploy import pods
from aviary.deploy.groups import PodGroup, plan_group, replica_resource
from aviary.deploy.options import Options
from aviary.deploy.pods import Spec
from aviary.errors import SetupError

_SECRETS = HUB_TOKENS | {"AWS_SECRET_ACCESS_KEY", "AWS_SESSION_TOKEN"}


class Manifest(NamedTuple):
    text: str
    notes: list[str]


def write_manifest(configs: Sequence[ModelConfig], options: Options) -> Manifest:
    for config in configs:
        _refuse_secrets(config, options)
    groups = [plan_group(config, options) for config in configs if not config.is_remote]
    remote = [config for config in configs if config.is_remote]  # They need no pods.
    documents = [
        _document("ray.io/v1", "RayService", _ray_service(groups, remote, options), options),
        _document("policy/v1", "PodDisruptionBudget", _disruption_budget(options), options),
        _document("networking.k8s.io/v1", "NetworkPolicy", _network_policy(options), options),
    ]
    header = (
        f"# Printed by `aviary deploy kuberay`. It needs the Secrets {options.name}-ray-token and "
        f"{options.name}-api-keys:\n# see docs/guides/kubernetes.md.\n"
    )
    notes = [note for group in groups for note in _notes(group)]
    variables = dict.fromkeys(filter(None, (config.remote.api_key_env for config in remote)))
    notes += [f"Put {variable} into the Secret {options.name}-credentials." for variable in variables]
    return Manifest(header + _to_yaml(*documents), notes)


def _document(api: str, kind: str, spec: Spec, options: Options) -> Spec:
    metadata = {"name": options.name, "labels": pods.labels(options)}
    return {"apiVersion": api, "kind": kind, "metadata": metadata, "spec": spec}


def _ray_service(groups: Sequence[PodGroup], remote: Sequence[ModelConfig], options: Options) -> Spec:
    remote_drains_s = (math.ceil(config.deployment_config.graceful_shutdown_timeout_s) for config in remote)
    return {
        "serveConfigV2": _to_yaml(_serve_config([*(group.config for group in groups), *remote], options)),
        # After an upgrade, the old cluster stays this long for its streams.
        "rayClusterDeletionDelaySeconds": max([*map(pods.drain_s, groups), *remote_drains_s]),
        "rayClusterConfig": {
            "rayVersion": version("ray"),
            "authOptions": {"mode": "token", "secretName": f"{options.name}-ray-token"},
            "enableInTreeAutoscaling": True,
            "autoscalerOptions": {"version": "v2", "securityContext": pods.CONTAINER_SECURITY},
            "headGroupSpec": pods.head_spec(len(groups), options),
            "workerGroupSpecs": [pods.worker_spec(group, options) for group in groups],
        },
    }


def _serve_config(configs: Sequence[ModelConfig], options: Options) -> Spec:
    models = [config.model_dump(mode="json", exclude_unset=True) for config in configs]
    # KubeRay never submits a failed app again.
    arguments = {"models": models, "log_format": "json", "keep_trying": True}
    application = {
        "name": "aviary",
        "route_prefix": "/",
        "import_path": "aviary.backend:router_application",
        "args": arguments | ({"state": options.state} if options.state else {}),
    }
    return {
        "http_options": {"host": "0.0.0.0", "port": pods.API_PORT},
        "logging_config": {"enable_access_log": False},
        "applications": [application],
    }


def _disruption_budget(options: Options) -> Spec:
    """Streams move off a worker that is evicted, but none outlives the head.

    An upgrade has two heads, of which the new one is ready long before it serves. So neither may go.
    """
    head = pods.labels(options) | {"ray.io/node-type": "head"}
    return {"selector": {"matchLabels": head}, "minAvailable": 2, "unhealthyPodEvictionPolicy": "AlwaysAllow"}


def _network_policy(options: Options) -> Spec:
    own = {"matchLabels": pods.labels(options)}
    operator = {"matchLabels": {"app.kubernetes.io/component": "kuberay-operator"}}
    return {
        "podSelector": own,
        "policyTypes": ["Ingress"],
        "ingress": [
            {"ports": [{"port": pods.API_PORT}]},
            {"from": [{"podSelector": own}]},
            {
                "from": [{"namespaceSelector": {}, "podSelector": operator}],
                "ports": [{"port": pods.DASHBOARD_PORT}],
            },
        ],
    }


def _variables(config: ModelConfig) -> set[str]:
    holders = (config.engine_config, config.deployment_config.ray_actor_options)
    return {
        name for each in holders for name, text in (each.runtime_env.get("env_vars") or {}).items() if text
    }


def _refuse_secrets(config: ModelConfig, options: Options) -> None:
    if secrets := sorted(_variables(config) & _SECRETS):
        raise SetupError(
            f"{config.model_id}: runtime_env.env_vars.{secrets[0]} is a secret, and a manifest is plain "
            f"text. Move it to the Secret {options.name}-credentials."
        )


def _notes(group: PodGroup) -> Iterator[str]:
    engine = group.config.engine_config
    yield from group.notes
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
        return True


def _represent_text(dumper: yaml.SafeDumper, text: str) -> yaml.Node:
    """Kubernetes reads YAML with another parser, for which such words as `y` and `1e3` are not text."""
    is_ambiguous = re.fullmatch(r"[yYnN]|[-+.\d][-+.\d_eE]*|0[oO]\d+", text)
    style = "|" if "\n" in text else "'" if is_ambiguous else None
    return dumper.represent_scalar("tag:yaml.org,2002:str", text, style)


_Dumper.add_representer(str, _represent_text)


def _to_yaml(*documents: Spec) -> str:
    return yaml.dump_all(documents, Dumper=_Dumper, sort_keys=False, width=1 << 20)

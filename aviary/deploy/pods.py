"""The head's and the workers' parts of a RayCluster."""

import json
import math
import shlex
from typing import Any

from aviary.cluster.environment import NO_USAGE_STATS, QUICK_NODES
from aviary.deploy.groups import HEAD_RESOURCE, PodGroup
from aviary.deploy.options import Options
from aviary.engine.vllm.installation import TESTED_VERSION

Spec = dict[str, Any]

API_PORT = 8000
DASHBOARD_PORT = 8265
CONTAINER_SECURITY: Spec = {"allowPrivilegeEscalation": False, "capabilities": {"drop": ["ALL"]}}

_USER = 1000  # As in docker/Dockerfile, like the folder below.
_WEIGHTS_FOLDER = "/weights"
_KEYS_FOLDER = "/etc/aviary"
_NODE_HEALTH = {"path": "/api/healthz", "port": 52365}
_PROXY_HEALTH = {"path": "/-/healthz", "port": API_PORT}
_OBJECT_STORE_BYTES = 512 << 20  # It holds only large request bodies.
_HEAD_DRAIN_S = 30  # KubeRay starts no new head until the old one has gone.
_EXIT_S = 30
_TPU_KINDS = {
    "v4": "tpu-v4-podslice",
    "v5e": "tpu-v5-lite-podslice",
    "v5p": "tpu-v5p-slice",
    "v6e": "tpu-v6e-slice",
}
_VARIABLES = {"AVIARY_AUTOSCALED": "1"} | NO_USAGE_STATS | QUICK_NODES


def labels(options: Options) -> dict[str, str]:
    return {"app.kubernetes.io/instance": options.name, "app.kubernetes.io/part-of": "aviary"}


def drain_s(group: PodGroup) -> int:
    return math.ceil(group.config.deployment_config.graceful_shutdown_timeout_s)


def head_spec(models: int, options: Options) -> Spec:
    """Return the RayCluster's headGroupSpec. Only the head has the secrets, and it passes them on."""
    # Each model may have a replica here. The size goes in steps, since a new size means a new cluster.
    memory = f"{4 + 2 * math.ceil(models / 4)}Gi"
    resources = {"requests": {"cpu": 2, "memory": memory}, "limits": {"memory": memory}}
    pod = _pod(options, options.image, resources, readiness=_NODE_HEALTH, drain_s=_HEAD_DRAIN_S)
    container = pod["spec"]["containers"][0]
    container["ports"] += [
        {"name": "gcs-server", "containerPort": 6379},
        {"name": "dashboard", "containerPort": DASHBOARD_PORT},
    ]
    container["env"].append({"name": "AVIARY_API_KEYS_FILE", "value": f"{_KEYS_FOLDER}/keys.yaml"})
    # The head chooses each model's runner, and its own image has no vLLM.
    container["env"].append({"name": "AVIARY_VLLM_VERSION", "value": TESTED_VERSION})
    container["envFrom"] = [{"secretRef": {"name": f"{options.name}-credentials", "optional": True}}]
    container["volumeMounts"].append({"name": "keys", "mountPath": _KEYS_FOLDER, "readOnly": True})
    pod["spec"]["volumes"].append({"name": "keys", "secret": {"secretName": f"{options.name}-api-keys"}})
    start = {"num-cpus": "0", "memory": "0"} | _start_params({HEAD_RESOURCE: 1})
    # KubeRay's own is headless, so clients would keep a dead head's address, and some Ingresses refuse it.
    service = {"spec": {"type": "ClusterIP", "publishNotReadyAddresses": True}}
    return {"rayStartParams": start, "headService": service, "template": pod}


def worker_spec(group: PodGroup, options: Options) -> Spec:
    """Return the RayCluster's workerGroupSpec for one model's pods."""
    size: Spec = {"cpu": group.cpus, "memory": f"{group.memory_gib}Gi"}
    size |= {"nvidia.com/gpu": group.gpus} if group.gpus else {}
    tpu = group.config.scaling_config.tpu
    size |= {"google.com/tpu": tpu.chips // tpu.hosts} if tpu else {}
    image = options.gpu_image if group.gpus else options.image
    image = options.tpu_image if group.config.engine_config.runner == "jax" else image
    # KubeRay sends requests to every worker pod that is ready, and not all of them have a proxy.
    pod = _pod(
        options,
        image,
        {"requests": size | {"ephemeral-storage": f"{group.disk_gib}Gi"}, "limits": size},
        _PROXY_HEALTH,
        drain_s(group),
    )
    # KubeRay ignores an edit that changes only a group's bounds.
    pod["metadata"]["annotations"] = {"aviary/pods": f"{group.least_pods} to {group.most_pods}"}
    pod["spec"]["automountServiceAccountToken"] = False
    if group.gpus:
        pod["spec"]["tolerations"] = [{"key": "nvidia.com/gpu", "operator": "Exists", "effect": "NoSchedule"}]
    if tpu:
        kind = _TPU_KINDS[tpu.version]
        pod["spec"]["nodeSelector"] = {
            "cloud.google.com/gke-tpu-accelerator": kind,
            "cloud.google.com/gke-tpu-topology": tpu.topology,
        }
    if group.config.scaling_config.placement_strategy.endswith("SPREAD"):
        peers = {"matchLabels": labels(options) | {"ray.io/group": group.name}}
        term = {"labelSelector": peers, "topologyKey": "kubernetes.io/hostname"}
        apart = {
            "preferredDuringSchedulingIgnoredDuringExecution": [{"weight": 100, "podAffinityTerm": term}]
        }
        pod["spec"]["affinity"] = {"podAntiAffinity": apart}
    return {
        "groupName": group.name,
        "replicas": group.first_pods,
        "minReplicas": group.least_pods,
        "maxReplicas": group.most_pods,
        **({"numOfHosts": group.hosts} if tpu else {}),
        "rayStartParams": _start_params(group.resources),
        "template": pod,
    }


def _start_params(resources: dict[str, int]) -> Spec:
    return {"resources": shlex.quote(json.dumps(resources)), "object-store-memory": str(_OBJECT_STORE_BYTES)}


def _pod(options: Options, image: str, resources: Spec, readiness: Spec, drain_s: int) -> Spec:
    # On SIGTERM, Ray lets the node's proxy and replicas finish their requests for this long.
    variables = _VARIABLES | {"RAY_GRACEFUL_SHUTDOWN_DRAIN_TIMEOUT_S": str(drain_s)}
    container = {
        "name": "ray",
        "image": image,
        "resources": resources,
        "ports": [{"name": "serve", "containerPort": API_PORT}],
        "env": [{"name": name, "value": value} for name, value in variables.items()],
        "startupProbe": _probe(_NODE_HEALTH, failures=60),
        "livenessProbe": _probe(_NODE_HEALTH, failures=24),
        "readinessProbe": _probe(readiness, failures=2),
        "securityContext": CONTAINER_SECURITY,
        "volumeMounts": [
            {"name": "shm", "mountPath": "/dev/shm"},
            {"name": "weights", "mountPath": _WEIGHTS_FOLDER},
        ],
    }
    claim = options.weights_claim
    weights: Spec = {"persistentVolumeClaim": {"claimName": claim}} if claim else {"emptyDir": {}}
    return {
        "metadata": {"labels": labels(options)},
        "spec": {
            "terminationGracePeriodSeconds": drain_s + _EXIT_S,
            "enableServiceLinks": False,  # A Service named aviary would set AVIARY_ variables.
            "securityContext": {
                "runAsNonRoot": True,
                "runAsUser": _USER,
                "fsGroup": _USER,
                "fsGroupChangePolicy": "OnRootMismatch",
                "seccompProfile": {"type": "RuntimeDefault"},
            },
            "containers": [container],
            "volumes": [
                {"name": "shm", "emptyDir": {"medium": "Memory", "sizeLimit": "2Gi"}},
                {"name": "weights"} | weights,
            ],
        },
    }


def _probe(target: Spec, failures: int) -> Spec:
    return {"httpGet": target, "periodSeconds": 5, "timeoutSeconds": 5, "failureThreshold": failures}

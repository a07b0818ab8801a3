"""The head's and the workers' parts of a RayCluster."""

import json
import math
import shlex
from typing import Any

from aviary.cluster.environment import NO_USAGE_STATS, QUICK_NODES
from aviary.config.schema import ModelConfig
from aviary.deploy.groups import HEAD_RESOURCE, PodGroup
from aviary.deploy.options import Options
from aviary.engine.vllm.installation import TESTED_VERSION

Spec = dict[str, Any]

API_PORT = 8000
ROUTER_PORT = 8001  # Routers in pods of their own listen here, with no proxy on the way.
DASHBOARD_PORT = 8265
ROUTERS, ROUTER_GROUP, ROUTER_RESOURCE = 2, "routers", "aviary-router"
TLS_FOLDER = "/etc/aviary-tls"
CONTAINER_SECURITY: Spec = {"allowPrivilegeEscalation": False, "capabilities": {"drop": ["ALL"]}}

_USER = 1000  # As in docker/Dockerfile, like the two folders below.
_WEIGHTS_FOLDER, _STATE_FOLDER = "/weights", "/state"
_KEYS_FOLDER = "/etc/aviary"
_NODE_HEALTH = {"path": "/api/healthz", "port": 52365}
_PROXY_HEALTH = {"path": "/-/healthz", "port": API_PORT}
_OBJECT_STORE_BYTES = 512 << 20  # It holds only large request bodies.
_HEAD_DRAIN_S = 30  # KubeRay starts no new head until the old one has gone.
_EXIT_S = 30
_MAX_ROUTER_PODS = 128  # Twice the limit on routers, for an update. Serve asks only for what it needs.
_TPU_KINDS = {
    "v4": "tpu-v4-podslice",
    "v5e": "tpu-v5-lite-podslice",
    "v5p": "tpu-v5p-slice",
    "v6e": "tpu-v6e-slice",
}
_VARIABLES = {"AVIARY_AUTOSCALED": "1"} | NO_USAGE_STATS | QUICK_NODES


def labels(options: Options) -> dict[str, str]:
    """Return the Kubernetes labels that all of the service's objects have."""
    return {"app.kubernetes.io/instance": options.name, "app.kubernetes.io/part-of": "aviary"}


def selector(options: Options, group: str) -> dict[str, str]:
    """Return the labels that select a group's pods. KubeRay itself sets `ray.io/group` on them."""
    return labels(options) | {"ray.io/group": group}


def drain_s(config: ModelConfig) -> int:
    """Return a model's graceful shutdown timeout, in whole seconds."""
    return math.ceil(config.deployment_config.graceful_shutdown_timeout_s)


def head_spec(models: int, options: Options) -> Spec:
    """Return the RayCluster's headGroupSpec, with memory for the replicas of `models` models.

    The head mounts the API keys and the credentials, and passes them on to the workers.
    """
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
    container["envFrom"] = _credentials(options)
    _mount_secret(pod, "keys", _KEYS_FOLDER, f"{options.name}-api-keys")
    if not options.state:
        _mount_state(pod, options)
    start = {"num-cpus": "0", "memory": "0"} | _start_params({HEAD_RESOURCE: 1})
    # KubeRay's own is headless, so clients would keep a dead head's address, and some Ingresses refuse it.
    service = {
        "metadata": {"labels": labels(options)},
        "spec": {"type": "ClusterIP", "publishNotReadyAddresses": True},
    }
    return {"rayStartParams": start, "headService": service, "template": pod}


def router_spec(drain_s: int, options: Options) -> Spec:
    """Return the workerGroupSpec of pods that each hold one router, so that answers outlast the head."""
    resources = {"requests": {"cpu": 1, "memory": "4Gi"}, "limits": {"memory": "4Gi"}}
    scheme = "HTTPS" if options.tls_secret else "HTTP"
    readiness = {"path": "/v1/health_check", "port": ROUTER_PORT, "scheme": scheme}
    pod = _pod(options, options.image, resources, readiness, drain_s)
    container = pod["spec"]["containers"][0]
    container["ports"].append({"name": "api", "containerPort": ROUTER_PORT})
    container["envFrom"] = _credentials(options)  # For the state's bucket.
    pod["spec"]["automountServiceAccountToken"] = False
    pod["spec"]["affinity"] = _on_different_nodes(selector(options, ROUTER_GROUP))
    if options.tls_secret:
        _mount_secret(pod, "tls", TLS_FOLDER, options.tls_secret)
    return {
        "groupName": ROUTER_GROUP,
        "replicas": ROUTERS,
        "minReplicas": ROUTERS,
        "maxReplicas": _MAX_ROUTER_PODS,
        "rayStartParams": {"num-cpus": "0", "memory": "0"} | _start_params({ROUTER_RESOURCE: 1}),
        "template": pod,
    }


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
        drain_s(group.config),
    )
    # KubeRay ignores an edit that changes only a group's bounds.
    pod["metadata"]["annotations"] = {"aviary/pods": f"{group.min_pods} to {group.max_pods}"}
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
        pod["spec"]["affinity"] = _on_different_nodes(selector(options, group.name))
    return {
        "groupName": group.name,
        "replicas": group.initial_pods,
        "minReplicas": group.min_pods,
        "maxReplicas": group.max_pods,
        **({"numOfHosts": group.hosts} if tpu else {}),
        "rayStartParams": _start_params(group.resources),
        "template": pod,
    }


def _credentials(options: Options) -> list[Spec]:
    """Return the `envFrom` entry for the service's optional credentials Secret."""
    return [{"secretRef": {"name": f"{options.name}-credentials", "optional": True}}]


def _mount_secret(pod: Spec, volume: str, folder: str, secret: str) -> None:
    """Mount a Secret read-only at `folder` in the pod's container."""
    pod["spec"]["containers"][0]["volumeMounts"].append(
        {"name": volume, "mountPath": folder, "readOnly": True}
    )
    pod["spec"]["volumes"].append({"name": volume, "secret": {"secretName": secret}})


def _mount_state(pod: Spec, options: Options) -> None:
    """Mount the service's state volume in the head pod, and require all head pods to share one node.

    An upgrade has two heads, and most volumes attach to only one node.
    """
    container = pod["spec"]["containers"][0]
    container["env"].append({"name": "AVIARY_STATE", "value": _STATE_FOLDER})
    container["volumeMounts"].append({"name": "state", "mountPath": _STATE_FOLDER})
    claim = {"claimName": f"{options.name}-state"}
    pod["spec"]["volumes"].append({"name": "state", "persistentVolumeClaim": claim})
    holders = labels(options) | {"aviary/state": "volume"}
    pod["metadata"]["labels"] = holders
    together = {"requiredDuringSchedulingIgnoredDuringExecution": [_node_of(holders)]}
    pod["spec"]["affinity"] = {"podAffinity": together}


def _on_different_nodes(peers: dict[str, str]) -> Spec:
    """Return an affinity that prefers nodes with no pod labelled `peers`."""
    preference = {"weight": 100, "podAffinityTerm": _node_of(peers)}
    return {"podAntiAffinity": {"preferredDuringSchedulingIgnoredDuringExecution": [preference]}}


def _node_of(peers: dict[str, str]) -> Spec:
    """Return the affinity term for the nodes that run a pod labelled `peers`."""
    return {"labelSelector": {"matchLabels": peers}, "topologyKey": "kubernetes.io/hostname"}


def _start_params(resources: dict[str, int]) -> Spec:
    """Return the `rayStartParams` that declare custom resources and the object store's size."""
    return {"resources": shlex.quote(json.dumps(resources)), "object-store-memory": str(_OBJECT_STORE_BYTES)}


def _pod(options: Options, image: str, resources: Spec, readiness: Spec, drain_s: int) -> Spec:
    """Return the base pod template of the head, router and worker groups.

    `readiness` is the readiness probe's HTTP target, and `drain_s` is how long requests may run after
    SIGTERM.
    """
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
    """Return an HTTP probe of `target` that fails after `failures` misses in a row."""
    return {"httpGet": target, "periodSeconds": 5, "timeoutSeconds": 5, "failureThreshold": failures}

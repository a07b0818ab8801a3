"""All of Aviary's use of Ray's private API. tests/serving/test_ray_private.py fails when Ray changes it."""

import math
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from dataclasses import replace
from pathlib import Path
from typing import Any

import ray
from ray._private import node, state, utils, worker
from ray.experimental import internal_kv

from aviary.addresses import with_port

HEAD_NODE = {"node:__internal_head__": 0.001}  # As an actor's resources, this keeps it on the head node.
_print_to_stdstream: Any = worker.print_to_stdstream


@contextmanager
def without_dashboard(meanwhile: Callable[[], object] = lambda: None) -> Iterator[None]:
    """Patch Ray for the block, so that a `ray.init` in it starts no dashboard, monitor or log monitor.

    The dashboard's process starts even when it is turned off, and asks cloud metadata services where it is,
    whatever the usage settings say. The monitors and the agent's modules only take memory and CPU.
    `meanwhile` is called once the node's processes have been launched, before the wait for them.
    """
    start_raylet = node.Node.start_raylet
    replacements = [
        (node.Node, "start_api_server", lambda self, **_: setattr(self, "_webui_url", "")),
        (node.Node, "start_monitor", lambda _: None),
        (node.Node, "start_log_monitor", lambda _: None),
        (node.Node, "start_raylet", lambda *place: (start_raylet(*place), meanwhile())),
        (utils, "get_dashboard_dependency_error", lambda: ImportError("Aviary needs no dashboard.")),
    ]
    originals = [getattr(owner, name) for owner, name, _ in replacements]
    for owner, name, replacement in replacements:
        setattr(owner, name, replacement)
    try:
        yield
    finally:
        for (owner, name, _), original in zip(replacements, originals, strict=True):
            setattr(owner, name, original)


def send_alerts_to_stderr() -> None:
    """Patch Ray to print its alerts, such as a node's death, on stderr, since results go to stdout."""
    module: Any = worker
    module.print_to_stdstream = lambda data, ignore_prefix: _print_to_stdstream(
        data | {"is_err": data["is_err"] or data["pid"] == "raylet"}, ignore_prefix
    )


def keep_replica_on_node_address() -> None:
    """Patch Serve to bind this replica's gRPC server to its node's address, not to every interface.

    Call this in the replica's constructor.
    """
    from ray.serve._private import replica

    address = with_port(ray.util.get_node_ip_address(), 0)
    module: Any = replica
    add_port = module.add_port_to_grpc_server
    module.add_port_to_grpc_server = lambda server, _: add_port(server, address)


def grpc_options(host: str, port: int, servicer: str) -> Any:
    """Return Serve gRPC options that bind the ingress to `host`, not to every interface.

    `servicer` is the import path of the function that registers the service. Serve has no such option, so
    unpickling the result patches each proxy before it binds.
    """
    from ray.serve.config import gRPCOptions

    class HostedOptions(gRPCOptions):
        def __reduce__(self) -> Any:
            """Pickle as a call to `_options_on_host`, so that unpickling patches the proxy."""
            return _options_on_host, (host, self.port, servicer)

    return HostedOptions(port=port, grpc_servicer_functions=[servicer])


def _options_on_host(host: str, port: int, servicer: str) -> Any:
    """Patch this process's Serve proxy to bind gRPC to `host`, and return the options."""
    from ray.serve._private import default_impl

    module: Any = default_impl
    module.add_grpc_address = lambda server, address: server.add_insecure_port(
        address.replace("[::]:", with_port(host, ""))
    )
    return grpc_options(host, port, servicer)


def serve_grpc_port(servicer: str) -> int | None:
    """Return a running Serve's gRPC port if it has this servicer, or else None."""
    options: Any = ray.get(_serve_controller().get_grpc_config.remote())
    return options.port if servicer in options.grpc_servicer_functions else None


def end_with_serve(actor: Any) -> None:
    """Register an actor for `serve shutdown` to kill. Serve's controller forgets this if it restarts."""
    ray.get(_serve_controller()._register_shutdown_cleanup_actor.remote(actor))


def _serve_controller() -> Any:
    """Return the actor handle of Serve's controller."""
    from ray.serve.context import _get_global_client

    client: Any = _get_global_client()
    return client._controller


def request_id() -> str:
    """Return Serve's id for the request that this replica is answering."""
    from ray.serve.context import _get_serve_request_context

    return str(_get_serve_request_context().request_id)


def begin_own_request(request: str) -> None:
    """Set Serve's internal request id in the current task's context to `request`, a fresh unique id.

    Serve's router spins if handle calls that wait together have the same id.
    """
    from ray.serve import context

    inherited = context._get_serve_request_context()
    variable: Any = context._serve_request_context
    variable.set(replace(inherited, _internal_request_id=request))


def serve_namespace() -> str:
    from ray.serve._private.constants import SERVE_NAMESPACE

    return SERVE_NAMESPACE


def kill_replica(actor_name: str) -> None:
    """Kill the named actor in Serve's namespace, if it is alive."""
    with suppress(ValueError):  # It is dead already.
        ray.kill(ray.get_actor(actor_name, serve_namespace()))


def restart_actor(actor: Any, node_id: str, pid: int) -> None:
    """Kill an actor so that Ray restarts it, but only if it still runs as `pid` on `node_id`."""
    found = state.actors(actor._actor_id.hex())
    if found and (found["Address"]["NodeID"], found["Pid"]) == (node_id, pid):
        ray.kill(actor, no_restart=False)


def open_handle(deployment: str, app: str) -> Any:
    """Return a ready Serve handle to an app's deployment. This blocks while the head is down."""
    from ray import serve

    handle: Any = serve.get_deployment_handle(deployment, app)
    handle._init(_run_router_in_separate_loop=True)
    return handle


def session_folder() -> Path:
    """Return this node's folder for Ray's logs and sockets."""
    own_node: Any = worker.global_worker.node
    return Path(own_node.get_session_dir_path())


def vital_processes() -> dict[str, int]:
    """Return the pids of the raylet and the GCS that this process has started."""
    own_node: Any = worker.global_worker.node
    return {name: own_node.all_processes[name][0].process.pid for name in ("raylet", "gcs_server")}


def with_code_version(deployment: Any, version: str) -> Any:
    """Return the deployment with a fixed code version, so that deploying it again restarts no replica."""
    return deployment.options(version=version, _internal=True)


def serve_http_address() -> tuple[str, int] | None:
    """Return Serve's HTTP host and port, or None if Serve is not running."""
    from ray.serve.context import _get_global_client

    client = _get_global_client(raise_if_no_controller_running=False)
    return (str(client.http_config.host), client.http_config.port) if client else None


def serve_has_proxies() -> bool:
    """Return whether the running Serve has HTTP proxies, and was not started with them disabled."""
    return bool(ray.get(_serve_controller().get_proxy_location.remote()) != "Disabled")


def free_resources() -> dict[str, dict[str, float]]:
    """Return each node's unreserved resources, by node id."""
    return dict(state.available_resources_per_node())


def draining_nodes() -> set[str]:
    """Return the ids of the nodes that Ray is draining."""
    return set(state.state.get_draining_nodes())


def autoscaler_node_types() -> list[tuple[str, dict[str, float], int]]:
    """Return each kind of node: its name, its resources, and the most there may be (-1 for no limit)."""
    config = state.state.get_cluster_config()
    groups = config.node_group_configs if config else ()
    return [(group.name, {"memory": math.inf} | dict(group.resources), group.max_count) for group in groups]


def local_accelerators() -> dict[str, float]:
    """Return the GPU resources that a node started here would have."""
    from ray._private.accelerators import NvidiaGPUAcceleratorManager as Gpus

    visible = Gpus.get_current_process_visible_accelerator_ids()
    count = Gpus.get_current_node_num_accelerators()
    count = count if visible is None else min(count, len(visible))
    return {"GPU": count, f"accelerator_type:{Gpus.get_current_node_accelerator_type()}": 1} if count else {}


def save_in_cluster(key: str, value: bytes | None) -> None:
    """Set a key in Ray's key-value store, or with None delete it."""
    if value is None:
        internal_kv._internal_kv_del(key, namespace="aviary")
    else:
        internal_kv._internal_kv_put(key, value, namespace="aviary")


def load_from_cluster(key: str) -> bytes | None:
    """Return a key's value in Ray's key-value store, or None."""
    value: bytes | None = internal_kv._internal_kv_get(key, namespace="aviary")
    return value


def node_options(folder: Path, memory: int) -> dict[str, Any]:
    """Return the private `ray.init` options for a node's temporary folder and memory."""
    return {"_temp_dir": str(folder), "_memory": memory}


def address_of_ray_start() -> str | None:
    """Return the address that `ray start` last recorded on this machine, if any."""
    address: str | None = utils.read_ray_address()
    return address

"""Aviary's Serve applications. These calls block."""

import os
import threading
from collections.abc import Iterable
from contextlib import suppress
from typing import Any

import ray
from ray import serve
from ray.serve.exceptions import RayServeException

from aviary.cluster import ray_private
from aviary.cluster.environment import QUICK_REPLICAS, without_secrets
from aviary.cluster.version import ModelVersion
from aviary.config.service import ServiceConfig
from aviary.deployers.ray.health import CHECK_PERIOD_S
from aviary.deployers.ray.replica.autoscaling import count_replicas
from aviary.deployers.ray.replica.deployment import ModelReplica
from aviary.deployers.ray.router.dispatch import MODEL_DEPLOYMENT
from aviary.deployers.ray.routers import RouterPlacement
from aviary.deployers.ray.shared_listener import SharedListener
from aviary.deployers.ray.table import ROUTER_APP, Owner
from aviary.errors import SetupError

OWN_ROUTERS = Owner(ROUTER_APP, "router")  # The routers of `aviary run`.
# Serve compares replicas' environments, but not their arguments. Undoing a failed edit must restart them too.
BUILD_VARIABLE = "AVIARY_BUILD"
MODEL_APP_PREFIX = "aviary-model-"

# Serve changes cloudpickle's global settings while it builds a deployment, and while it reads a status.
_PICKLING = threading.Lock()
_COMMON: dict[str, Any] = {
    "max_ongoing_requests": 1_000_000,  # Aviary bounds its own queues, fairly and with a 429.
    "graceful_shutdown_wait_loop_s": 0.2,
    "health_check_period_s": CHECK_PERIOD_S,
    "logging_config": {"enable_access_log": False},
}


def merge_runtime_envs(*layers: dict[str, Any]) -> dict[str, Any]:
    """Merge Ray runtime environments. Later ones win, and `env_vars` are merged by name."""
    merged = {key: value for layer in layers for key, value in layer.items() if key != "env_vars"}
    variables = {name: value for layer in layers for name, value in layer.get("env_vars", {}).items()}
    return merged | ({"env_vars": variables} if variables else {})


def _runtime_env(*layers: dict[str, Any]) -> dict[str, Any]:
    """Merge runtime envs over the fast-start defaults, which the operator's environment overrides."""
    quick = {name: os.environ.get(name, value) for name, value in QUICK_REPLICAS.items()}
    return merge_runtime_envs({"env_vars": quick}, *layers)


def own_runtime_env() -> dict[str, Any]:
    """Return this process's Ray runtime environment, or {} outside Ray."""
    return dict(ray.get_runtime_context().runtime_env) if ray.is_initialized() else {}


def router_deployment(
    router: type, replicas: int, placement: RouterPlacement, build: str = "", **more: Any
) -> Any:
    """Wrap a router class as a Serve ingress deployment, with `more` as further deployment options.

    `build` identifies the Serve app's revision. It goes into the environment, so a new one restarts the
    replicas.
    """
    options: dict[str, Any] = {"num_cpus": 0, "resources": placement.resources}
    more |= {"max_replicas_per_node": placement.max_per_node} if placement.max_per_node else {}
    # Serve gives the app's environment only to a deployment that has none of its own.
    options["runtime_env"] = _runtime_env(own_runtime_env(), {"env_vars": {BUILD_VARIABLE: build}})
    return serve.deployment(
        name=OWN_ROUTERS.deployment,
        num_replicas=replicas,
        ray_actor_options=options,
        **_COMMON | more,
    )(serve.ingress()(router))


def _submit(target: serve.RunTarget) -> None:
    """Ask Serve to deploy an app, without waiting for it to run."""
    serve.run_many([target], wait_for_applications_running=False)


def deploy_router(
    service: ServiceConfig, listener: SharedListener | None, placement: RouterPlacement
) -> None:
    """Deploy the routers of `aviary run` as a Serve app, without waiting for them."""
    from aviary.deployers.ray.router.deployment import Router

    try:
        with _PICKLING:
            settings = service.model_copy(update={"router_nodes": placement.nodes})
            bound = router_deployment(Router, service.routers, placement).bind(settings, listener)
            # Routers with a port of their own stay off Serve's proxy, which has no TLS.
            _submit(serve.RunTarget(bound, ROUTER_APP, route_prefix=None if listener else "/"))
    except RayServeException as error:  # Another app may have the route.
        raise SetupError(f"The router could not start: {str(error).strip().splitlines()[-1]}") from None


def deploy_model(app: str, version: ModelVersion, replicas: int) -> None:
    """Deploy a model version as a Serve app, without waiting. Deploying it again changes only its scaling.

    `replicas` is the initial count if the model autoscales.
    """
    settings = version.config.deployment_config
    scaling = version.config.autoscaling
    options = settings.ray_actor_options.model_dump(exclude_none=True)
    # The replica reads the tokenizer, so it needs the workers' environment too.
    options["runtime_env"] = _runtime_env(
        without_secrets(version.config.engine_config.runtime_env), without_secrets(options["runtime_env"])
    )
    count: dict[str, Any] = {"num_replicas": scaling.min_replicas}
    if scaling.min_replicas < scaling.most_replicas:
        limits = {
            "max_replicas": scaling.most_replicas,
            "initial_replicas": replicas,
            "target_ongoing_requests": scaling.target_ongoing_requests or settings.max_ongoing_requests / 2,
            "metrics_interval_s": min(1, scaling.look_back_period_s / 2),
            "policy": {"policy_function": count_replicas},
        }
        count = {"autoscaling_config": scaling.model_dump(exclude_none=True) | limits}
    try:
        with _PICKLING:
            deployment = serve.deployment(
                name=MODEL_DEPLOYMENT,
                ray_actor_options=options,
                graceful_shutdown_timeout_s=settings.graceful_shutdown_timeout_s,
                **count,
                **_COMMON,
            )(ModelReplica)
            bound = ray_private.with_code_version(deployment, app).bind(version)
            _submit(serve.RunTarget(bound, app, route_prefix=None))
    except (ValueError, TypeError) as error:
        raise SetupError(f"Ray refused the settings of {version.config.model_id}: {error}") from None


def _applications() -> dict[str, Any]:
    """Return the status of each Serve app, by name."""
    with _PICKLING:
        return dict(serve.status().applications)


def app_state(app: str) -> str:
    """Return a Serve app's status, such as "RUNNING", or "NOT_STARTED" if there is no such app."""
    status = _applications().get(app)
    return status.status.value if status else "NOT_STARTED"


def own_apps() -> list[str]:
    """List the Serve apps that Aviary has deployed for its models."""
    return [name for name in _applications() if name.startswith(MODEL_APP_PREFIX)]


def deleted(owners: Iterable[Owner]) -> list[Owner]:
    """Return those (Serve app, deployment) pairs whose app or deployment no longer exists in Serve.

    An app that is still being built lists no deployments, and does not count as deleted.
    """
    present = {name: app.deployments for name, app in _applications().items()}
    return [
        owner
        for owner in owners
        if owner.app not in present or (present[owner.app] and owner.deployment not in present[owner.app])
    ]


def delete_app(app: str) -> None:
    # A replica that was never placed outlasts Serve's wait. It holds nothing, and goes by itself later.
    with suppress(TimeoutError):
        serve.delete(app)

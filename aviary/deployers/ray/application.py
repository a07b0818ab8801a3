"""The router of a Serve config or of `serve run`, which also deploys the app's models."""

import asyncio
import logging
import os
import sys
import time
from collections.abc import Callable, Sequence
from functools import partial

from ray import serve

from aviary.api.tls import open_certificate
from aviary.cluster import ray_private
from aviary.cluster.capacity import NoRoom
from aviary.cluster.environment import QUICK_REPLICAS, prepare_process
from aviary.cluster.nodes import connected_cluster, run_on_head
from aviary.cluster.preflight import Preflight, check_models
from aviary.cluster.version import ModelVersion
from aviary.config.application import Application
from aviary.config.schema import ModelConfig
from aviary.config.service import ServiceConfig
from aviary.deployers.ray.control import RayControl
from aviary.deployers.ray.coordinator.apps import BUILD_VARIABLE, merge_runtime_envs, own_runtime_env
from aviary.deployers.ray.router.deployment import Router
from aviary.deployers.ray.shared_listener import SharedListener
from aviary.deployers.ray.table import Owner
from aviary.errors import InvalidRequest, ModelNotFound, SetupError

_MAX_BACKOFF_S = 60


class DeclaringRouter(Router):
    async def __init__(self, application: Application) -> None:  # type: ignore[misc]
        """Have the coordinator deploy the application's models, wait for them, and start routing.

        Serve reports the app as running once this returns. If it raises, the old routers keep serving.
        """
        prepare_process()
        logging.getLogger("ray.serve").addFilter(_is_not_a_callers_error)
        listening, context = (
            await asyncio.to_thread(ray_private.serve_http_address),
            serve.get_replica_context(),
        )
        host = listening[0] if listening else "127.0.0.1"
        service = await asyncio.to_thread(run_on_head, application.complete_service, host)
        open_certificate(service)  # A mistake in it shows before any model starts.
        build = os.environ[BUILD_VARIABLE]
        owner = Owner(context.app_name, context.deployment)
        configs = [_within_own_environment(config) for config in application.models]
        self._own_models = [config.model_id for config in configs]
        declare = partial(_declare, owner, build, configs, service)
        await (_until_it_works(owner, declare) if application.keep_trying else asyncio.to_thread(declare))
        port = application.direct_port
        await super().__init__(service, SharedListener(host, port) if port else None)


async def _until_it_works(owner: Owner, declare: Callable[[], None]) -> None:
    """Call `declare`, which deploys the Serve app `owner`'s models, with backoff until it succeeds.

    Serve itself tries only three times, too few for a Hub outage. A SetupError is raised if the coordinator
    allows no retry, as when the app's previous revision is still serving.
    """
    wait_s = 1
    while True:
        try:
            return await asyncio.to_thread(declare)
        except SetupError as error:
            control = await asyncio.to_thread(RayControl.for_serve)
            if not await asyncio.to_thread(control.defer_start, owner, str(error)):
                raise
            _tell(f"Trying again soon. {error}")
        await asyncio.sleep(wait_s := min(2 * wait_s, _MAX_BACKOFF_S))


def _declare(owner: Owner, build: str, configs: Sequence[ModelConfig], settings: ServiceConfig) -> None:
    """Register a Serve app with the coordinator, load the stored state, and check and deploy its models.

    The models are left alone if the app's revision `build` has been applied already.
    """
    control = RayControl.for_serve()
    staying = control.enter(owner, build)
    control.open_state(settings, None)  # Its keys count only once its models have started.
    if staying is None:
        return
    preflight = _check_once_nodes_have_joined(configs, staying)
    for line in preflight.notes:
        _tell(f"Note: {line}")
    _tell(f"Starting {', '.join(config.model_id for config in configs)}.")
    control.declare(owner, build, preflight.versions)


def _check_once_nodes_have_joined(
    configs: Sequence[ModelConfig], staying: Sequence[ModelVersion]
) -> Preflight:
    """Preflight `configs` beside the `staying` models, waiting up to `pg_timeout_s` for room on new nodes.

    KubeRay deploys as soon as the head is up, before the other nodes have joined.
    """
    deadline = time.monotonic() + max(config.scaling_config.pg_timeout_s for config in configs)
    while True:
        capacity = connected_cluster()
        try:
            return check_models(configs, capacity, staying, strict=False)
        except NoRoom as error:
            _tell(f"Waiting for nodes to join. {error}")
            while connected_cluster() == capacity:
                if time.monotonic() > deadline:
                    raise
                time.sleep(1)


def _within_own_environment(config: ModelConfig) -> ModelConfig:
    """Return the config with the app's runtime_env merged under the model's own."""
    if config.is_remote:
        return config
    own = own_runtime_env()
    variables = {
        name: value
        for name, value in own.pop("env_vars", {}).items()
        if name not in (*QUICK_REPLICAS, BUILD_VARIABLE)
    }
    engine = config.engine_config
    merged = merge_runtime_envs(own, {"env_vars": variables}, engine.runtime_env)
    return config.model_copy(update={"engine_config": engine.model_copy(update={"runtime_env": merged})})


def _is_not_a_callers_error(record: logging.LogRecord) -> bool:
    """Return False for a log record of a caller's error, whose message may quote the request."""
    return not (record.exc_info and isinstance(record.exc_info[1], InvalidRequest | ModelNotFound))


def _tell(text: str) -> None:
    """Write a line for the operator to Serve's log and to the real stderr."""
    logging.getLogger("ray.serve").info(text, extra={"log_to_stderr": False})
    print(text, file=sys.__stderr__, flush=True)  # The real one, which `serve run` shows.

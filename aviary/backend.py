"""Aviary as Ray Serve applications, for `serve run` and Serve config files. See docs/ray-serve.md."""

import secrets
from collections.abc import Mapping
from typing import Any

from ray.serve import Application
from ray.serve.exceptions import RayServeException

from aviary.config.application import MODEL_LISTS, read_arguments
from aviary.errors import SetupError

__all__ = ["add_jetstream", "llm_application", "router_application"]


def router_application(args: Mapping[str, Any]) -> Application:
    """Serve the models in `args["models"]`."""
    return _build(args, MODEL_LISTS)


def llm_application(args: Mapping[str, Any]) -> Application:
    """Serve the model in `args["model"]`."""
    return _build(args, ("model",))


def add_jetstream(servicer: Any, server: Any) -> None:
    """For a Serve config's `grpc_servicer_functions`."""
    from aviary.api.jetstream.stubs import add_to_server

    add_to_server(servicer, server)


def _build(args: Mapping[str, Any], model_keys: tuple[str, ...]) -> Application:
    from aviary.serving.application import DeclaringRouter  # Proxies import this module, and need none of it.
    from aviary.serving.apps import router_deployment

    try:
        application = read_arguments(args, model_keys)
    except SetupError as error:
        raise RayServeException(str(error)) from None  # Serve would try any other kind three more times.
    drain_s = max(config.deployment_config.graceful_shutdown_timeout_s for config in application.models)
    deployment = router_deployment(
        DeclaringRouter,
        application.service.routers,
        max_surge_percent=100,  # The old routers stay until the new ones are ready,
        graceful_shutdown_wait_loop_s=2,  # and until the proxies have heard of it.
        graceful_shutdown_timeout_s=drain_s,
    )
    bound: Application = deployment.bind(application, secrets.token_hex(8))
    return bound

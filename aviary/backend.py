"""Aviary as Ray Serve applications, for `serve run` and Serve config files. See docs/ray-serve.md."""

import asyncio
import secrets
from collections.abc import AsyncIterator, Iterable, Iterator, Mapping
from contextlib import contextmanager
from typing import Any

from ray.serve import Application
from ray.serve.exceptions import RayServeException

from aviary.api.call import Call
from aviary.cluster import ray_private
from aviary.config.application import MODEL_LISTS, read_arguments
from aviary.config.service import HEAD
from aviary.deployers.ray.application import DeclaringRouter
from aviary.deployers.ray.coordinator.apps import router_deployment
from aviary.deployers.ray.routers import RouterPlacement, notice_s
from aviary.engine.request import Request
from aviary.errors import InvalidRequest, ModelNotFound, SetupError
from aviary.offline.parameters import as_plain, is_conversation, read_request
from aviary.offline.results import Reader, Result, Update, make_result

__all__ = ["add_jetstream", "llm_application", "router_application"]


def router_application(args: Mapping[str, Any]) -> Application:
    """Build the Ray Serve application that serves the models in `args["models"]`."""
    return _build(args, MODEL_LISTS)


def llm_application(args: Mapping[str, Any]) -> Application:
    """Build the Ray Serve application that serves the one model in `args["model"]`."""
    return _build(args, ("model",))


def add_jetstream(servicer: Any, server: Any) -> None:
    """Add the JetStream generation API to a gRPC server. Serve calls it via `grpc_servicer_functions`."""
    from aviary.api.jetstream.stubs import add_to_server

    add_to_server(servicer, server)


class _Ingress(DeclaringRouter):
    """The methods of the app's Serve handle. Callers are inside the cluster, so they need no key."""

    async def generate(self, prompt: Any, *, model: str | None = None, **parameters: Any) -> Result:
        """Continue a text or a list of token ids, or answer a list of messages."""
        with self._call("generate") as call:
            return await _answer(call, self._choose(model), prompt, _read(prompt, parameters))

    async def batch_generate(
        self, prompts: Iterable[Any], *, model: str | None = None, **parameters: Any
    ) -> list[Result]:
        """Run `generate` on the prompts concurrently, and return the results in their order.

        If one fails, the others are cancelled.
        """
        with self._call("batch_generate") as call:
            card, prompts = call.model(self._choose(model)), as_plain(prompts)
            if not isinstance(prompts, list):
                raise InvalidRequest("prompts must be a list. Use `generate` for one.", param="prompts")
            requests = [_read(prompt, parameters) for prompt in prompts]
            max_concurrent = card.config.deployment_config.max_ongoing_requests // (
                requests[0].choices if requests else 1
            )
            slots = asyncio.Semaphore(max(max_concurrent, 1))  # More would only fill the model's queue.

            async def answer(prompt: Any, request: Request) -> Result:
                """Answer one prompt, once fewer than the concurrency limit are running."""
                async with slots:
                    return await _answer(call, card.id, prompt, request)

            tasks = [asyncio.create_task(answer(*pair)) for pair in zip(prompts, requests, strict=True)]
            try:
                return await asyncio.gather(*tasks)
            finally:
                for task in tasks:
                    task.cancel()

    async def stream(
        self, prompt: Any, *, model: str | None = None, **parameters: Any
    ) -> AsyncIterator[Update]:
        """Stream the updates of a `generate` call. It needs `handle.options(stream=True)`."""
        with self._call("stream") as call:
            request = _read(prompt, parameters)
            output = await call.start(self._choose(model), request)
            readers = [Reader(request, output.prepared, index) for index in range(request.choices)]
            request_id = ray_private.request_id()
            async for index, delta in output:
                yield Update(request_id=request_id, **readers[index].read(delta))

    @contextmanager
    def _call(self, method: str) -> Iterator[Call]:
        """Yield the `Call`, a request's context, for one call of the Serve handle's `method`.

        The request is logged, and what it holds is released when the block ends.
        """
        call = Call(self._backend, self._service)
        with (
            self._journal.request("handle", method, {"x-request-id": ray_private.request_id()}),
            call.cleanup,
        ):
            yield call

    def _choose(self, model: str | None) -> str:
        """Return `model`, or if it is None the app's only model. With several, None raises ModelNotFound."""
        if model is None and len(self._own_models) > 1:
            known = ", ".join(self._own_models)
            raise ModelNotFound(f"Name a model, as model=ID. The models are: {known}.", param="model")
        return self._own_models[0] if model is None else str(model)


def _read(prompt: Any, parameters: Mapping[str, Any]) -> Request:
    """Build a chat or completion request, depending on whether `prompt` is a list of messages."""
    return read_request(prompt, parameters, chat=is_conversation(as_plain(prompt)))


async def _answer(call: Call, model: str, prompt: Any, request: Request) -> Result:
    """Run a request on a model to its end, and return its result."""
    output = await call.start(model, request)
    return make_result(prompt, request, output.prepared, await output.whole())


def _build(args: Mapping[str, Any], model_keys: tuple[str, ...]) -> Application:
    """Build the Serve application whose router replicas serve the models in `args`.

    `model_keys` names the keys of `args` that may hold models. Bad arguments raise RayServeException.
    """
    try:
        application = read_arguments(args, model_keys)
    except SetupError as error:
        raise RayServeException(str(error)) from None  # Serve would try any other kind three more times.
    drain_s = max(config.deployment_config.graceful_shutdown_timeout_s for config in application.models)
    service = application.service
    deployment = router_deployment(
        _Ingress,
        service.routers,
        RouterPlacement(service.router_nodes or HEAD),
        build=secrets.token_hex(8),
        max_surge_percent=100,  # The old routers stay until the new ones are ready,
        graceful_shutdown_wait_loop_s=2,  # and until the proxies have heard of it.
        graceful_shutdown_timeout_s=drain_s + notice_s(service),
    )
    bound: Application = deployment.bind(application)
    return bound

"""The router's Serve deployment: the HTTP application, with the cluster's models behind it."""

import asyncio
import logging
from collections.abc import Mapping
from dataclasses import replace
from typing import Any

from ray.exceptions import RayError
from starlette.types import ASGIApp

from aviary.api.app import create_app
from aviary.api.backend import ModelCard
from aviary.config.service import ApiKey, ServiceConfig
from aviary.engine.request import Conversation, Request, Tokens
from aviary.errors import AviaryError, Unavailable
from aviary.serving import ray_private
from aviary.serving.dispatch import Dispatcher
from aviary.serving.flight import Flight
from aviary.serving.messages import Detokenize, Tokenize
from aviary.serving.table import RouterReport, Table
from aviary.serving.uplink import Uplink, find_coordinator


class ClusterBackend:
    def __init__(self, dispatcher: Dispatcher) -> None:
        self._dispatcher = dispatcher
        self._coordinator = find_coordinator()

    def models(self) -> Mapping[str, ModelCard]:
        routes = self._dispatcher.table.routes.values()
        return {card.id: card for route in routes for card in route.card.with_adapters()}

    async def status(self) -> dict[str, Any]:
        try:
            return dict((await self._coordinator.status.remote())["models"])
        except RayError:
            raise Unavailable("The status cannot be read just now.", headers={"retry-after": "1"}) from None

    def _deployed_as(self, model: str) -> str:
        card = None if model in self._dispatcher.table.routes else self.models().get(model)
        return (card and card.parent) or model

    async def start(self, model: str, request: Request) -> Flight:
        base = self._deployed_as(model)
        flight = Flight(self._dispatcher, base, request if base == model else replace(request, adapter=model))
        try:
            await flight.accepted()
        except asyncio.CancelledError:
            flight.close()
            raise
        return flight

    async def tokenize(self, model: str, prompt: str | Conversation, add_special_tokens: bool) -> Tokens:
        query = Tokenize(prompt, add_special_tokens)
        tokens = await Flight(self._dispatcher, self._deployed_as(model), query).answer()
        assert isinstance(tokens, tuple)
        return tokens

    async def detokenize(self, model: str, tokens: Tokens) -> str:
        return str(await Flight(self._dispatcher, self._deployed_as(model), Detokenize(tokens)).answer())

    async def admit(self, key: ApiKey) -> dict[str, str]:
        try:
            verdict: dict[str, str] | AviaryError = await self._coordinator.admit.remote(key)
        except RayError:
            raise Unavailable(
                "Rate limits cannot be checked just now.", headers={"retry-after": "1"}
            ) from None
        if isinstance(verdict, AviaryError):
            raise verdict
        return verdict

    def charge(self, key: ApiKey, tokens: int) -> None:
        self._coordinator.charge.remote(key, tokens)


class Router:
    async def __init__(self, service: ServiceConfig) -> None:  # type: ignore[misc]
        ray_private.keep_replica_on_node_address()
        logging.getLogger("aviary").handlers = logging.getLogger("ray.serve").handlers
        self._service = service
        self._dispatcher = Dispatcher()
        await self._dispatcher.open()
        self._uplink = Uplink(self._describe, self._adopt)
        await self._dispatcher.changed.wait()

    def __serve_build_asgi_app__(self) -> ASGIApp:
        return create_app(ClusterBackend(self._dispatcher), self._service)

    def _describe(self) -> RouterReport:
        return RouterReport(self._dispatcher.table.revision, dict(self._dispatcher.requests))

    def _adopt(self, table: Table) -> None:
        self._dispatcher.update(table)
        self._uplink.report()

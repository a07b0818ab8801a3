"""Answers a batch job's rows as the HTTP routes would, with no server."""

from aviary.api.batches.rows import answer, openai_record, parse_body
from aviary.api.call import Call
from aviary.config.service import ServiceConfig
from aviary.deployers.embedded.local_backend import LocalBackend
from aviary.rows.requests import Row
from aviary.rows.results import Outcome
from aviary.workers.client import EngineClient

__all__ = ["RowAnswerer", "openai_record", "parse_body"]


class RowAnswerer:
    """Runs rows on one engine client, with no keys, limits or state."""

    def __init__(self, client: EngineClient) -> None:
        self._backend, self._service = LocalBackend.around(client), ServiceConfig()

    async def answer(self, row: Row) -> Outcome:
        """Run one batch row's request through the handler for its URL. Return the response body or error."""
        return await answer(row, Call(self._backend, self._service))

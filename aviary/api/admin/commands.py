"""Passes an admin request on to the service as a command, and gives its failures their HTTP status."""

from http import HTTPStatus
from typing import Annotated

from fastapi import Depends, Header, Request

from aviary.api.routing import CurrentCall
from aviary.errors import AviaryError, InvalidRequest, NameTaken, SetupError, Unavailable
from aviary.service.control import Command, Result
from aviary.storage.store import StorageError


class Conflict(AviaryError):
    status, code = HTTPStatus.CONFLICT, "conflict"


def as_http_error(error: AviaryError) -> AviaryError:
    """Map a setup error to a 400 or 409, and a storage error to a 503. Return any other unchanged.

    The message keeps its details, since the caller is an operator.
    """
    if isinstance(error, SetupError):
        return (Conflict if isinstance(error, NameTaken) else InvalidRequest)(str(error))
    return Unavailable(str(error)) if isinstance(error, StorageError) else error


class Sender:
    """Sends an admin request's commands to the service, under the caller's name for the audit log."""

    def __init__(
        self,
        call: CurrentCall,
        request: Request,
        x_aviary_actor: Annotated[
            str, Header(max_length=200, description="Who asks, for the audit log.")
        ] = "",
    ) -> None:
        """Name the actor for the audit log, from the client's address and X-Aviary-Actor."""
        self.settings, self._backend = call.service, call.backend
        source = f"admin key from {request.client.host}" if request.client else "admin key"
        self._actor = f"{source}, as {x_aviary_actor}" if x_aviary_actor else source

    async def __call__(self, command: Command[Result]) -> Result:
        """Run an admin command and return its result. Setup and storage errors are raised as HTTP errors."""
        try:
            return await self._backend.control(command, self._actor)
        except AviaryError as error:
            raise as_http_error(error) from None


Send = Annotated[Sender, Depends()]

"""What one protocol adds to the HTTP application."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import IO

from fastapi import APIRouter, Response

from aviary.errors import AviaryError


@dataclass(frozen=True, slots=True, kw_only=True)
class Mount:
    """One protocol's routers, and its hooks into the gate. Most hooks take a request's path."""

    routers: Sequence[APIRouter] = ()
    # Whether a GET needs no key. A route is guarded unless its protocol says otherwise.
    is_open: Callable[[str], bool] = lambda _: False
    # Whether a POST's route reads the body itself, under a limit of its own. Otherwise it is a JSON object.
    reads_body: Callable[[str], bool] = lambda _: False
    # Opens an uploaded file, by its owner and its id.
    open_file: Callable[[str, str], IO[bytes]] | None = None
    # Returns None for another protocol's path. Errors that nobody claims take OpenAI's shape.
    render_error: Callable[[str, AviaryError], Response | None] = lambda *_: None

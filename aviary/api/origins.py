"""Keeps web pages from using a service that has no keys, through their visitor's browser.

A page can point a name of its own at this machine, which shows in Host. It can also post to any address
without reading the answer, which shows in Origin.
"""

import ipaddress
import re
from contextlib import suppress

from starlette.datastructures import Headers

from aviary.config.service import ServiceConfig
from aviary.errors import Forbidden

_PORT = re.compile(r":\d*$")


def check_host_and_origin(headers: Headers, service: ServiceConfig, *, is_change: bool) -> None:
    """Raise Forbidden for an unknown Host name or, if `is_change`, for an Origin that is not allowed.

    This guards a service without API keys against DNS rebinding and cross-site requests. `is_change` means
    any method but GET and HEAD.
    """
    host = headers.get("host", "").lower()
    if not (service.allow_anonymous or _is_own_name(_hostname(host), service)):
        raise Forbidden(
            f"This service has no keys, so it does not answer to the name {host[:200]!r}. Start it with "
            "--allowed-host and that name (in a Serve config, `allowed_hosts`), or give it a key."
        )
    origin = headers.get("origin")
    if not is_change or origin is None or {"*", origin} & {*service.cors_origins}:
        return
    # Another site's page cannot set the second header: its browser would first ask, and be refused.
    if origin.lower().partition("://")[2] not in {host, headers.get("x-forwarded-host", host).lower()} - {""}:
        raise Forbidden(
            f"This service has no keys, so it takes no request from a page of {origin[:200]!r}. Start it "
            "with --cors-origin and that origin (in a Serve config, `cors_origins`), or give it a key."
        )


def _hostname(host: str) -> str:
    """Return a Host header's name in lower case, without its port, brackets or final dot."""
    return _PORT.sub("", host.lower()).strip("[]").removesuffix(".")


def _is_own_name(name: str, service: ServiceConfig) -> bool:
    """Return whether a host name is an IP address, localhost, or one that the operator allows."""
    with suppress(ValueError):
        ipaddress.ip_address(name)
        return True  # No page can have been loaded from elsewhere under this machine's address.
    allowed = {"", "localhost", *map(_hostname, service.allowed_hosts)}
    return bool({name, "*"} & allowed) or name.endswith(".localhost")

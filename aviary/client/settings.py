"""Which server a client calls, and with which key."""

import os
import sys

from aviary.client.endpoint import Endpoint, ResponseError, api_root

OPENAI_PREFIX = "openai://"

_LOCAL_URL = "http://127.0.0.1:8000"


def _first_set(*names: str) -> tuple[str, str]:
    """Return the name and value of the first non-blank environment variable, or two empty strings."""
    return next(((name, value) for name in names if (value := os.environ.get(name, "").strip())), ("", ""))


def service_endpoint(url: str | None = None, key: str | None = None, *, announce: bool = False) -> Endpoint:
    """Return the service's endpoint, from the arguments, the environment or the local default.

    `announce` prints a URL that comes from the environment, where it is easily forgotten.
    """
    source, url = ("--url", url) if url else _first_set("AVIARY_URL", "OPENAI_API_BASE")
    # That variable may be left over from another provider, which must not get an Aviary key.
    own_keys = () if source == "OPENAI_API_BASE" else ("AVIARY_TOKEN", "AVIARY_API_KEY")
    endpoint = Endpoint(
        api_root(url or _LOCAL_URL, source),
        (key or _first_set(*own_keys, "OPENAI_API_KEY")[1]).strip(),
        url_hint=f"Start one with `aviary run`, or {f'check {source}' if source else 'set AVIARY_URL'}.",
        key_hint="Check --api-key." if key else f"Put a valid one in {(*own_keys, 'OPENAI_API_KEY')[0]}.",
    )
    if announce and source not in ("", "--url") and os.environ.get("AVIARY_SILENT", "0") == "0":
        print(f"Using {endpoint.backend_url}, from {source}.", file=sys.stderr)
    return endpoint


def openai_endpoint(key_variable: str = "OPENAI_API_KEY") -> Endpoint:
    """Return OpenAI's endpoint, or that of OPENAI_BASE_URL, with the key in `key_variable`."""
    if not (key := _first_set(key_variable)[1]):
        raise ResponseError(f"Set {key_variable} to call OpenAI's models.")
    source, url = _first_set("OPENAI_BASE_URL")
    return Endpoint(
        api_root(url or "https://api.openai.com", source),
        key,
        url_hint=f"Check {source or 'the network'}.",
        key_hint=f"Check {key_variable}.",
    )


def locate(model: str, service: Endpoint) -> tuple[Endpoint, str]:
    """Return OpenAI's endpoint for an `openai://` model, or else `service`, and the model's name there."""
    if model.startswith(OPENAI_PREFIX):
        return openai_endpoint(), model.removeprefix(OPENAI_PREFIX)
    return service, model

"""A small client for a running service, with the original Aviary's functions.

AVIARY_URL names the service, by default the local one, and AVIARY_TOKEN holds its key.
"""

import subprocess
import sys
import warnings
from collections.abc import Iterator
from typing import Any

from aviary.client import calls, settings
from aviary.client.endpoint import Endpoint, NoService, ResponseError, URLNotSetException
from aviary.errors import AviaryError

__all__ = [
    "AviaryError",
    "ChatCompletion",
    "Completion",
    "Model",
    "NoService",
    "ResponseError",
    "URLNotSetException",
    "completions",
    "get_aviary_backend",
    "metadata",
    "models",
    "query",
    "run",
    "shutdown",
    "stream",
]


class _Object(dict[str, Any]):
    """A JSON object whose keys can also be read as attributes, at any depth."""

    def __init__(self, fields: dict[str, Any]) -> None:
        super().__init__({key: _wrap(value) for key, value in fields.items()})

    def __getattr__(self, name: str) -> Any:
        try:
            return self[name]
        except KeyError:
            raise AttributeError(name) from None


def _wrap(value: Any) -> Any:
    """Convert the dicts in a JSON value to objects with attribute access."""
    if isinstance(value, list):
        return [_wrap(item) for item in value]
    return _Object(value) if isinstance(value, dict) else value


class Model(_Object):
    """What GET /v1/models/{id} returns."""


class Completion(_Object):
    """An answer of /v1/completions, or a chunk of one."""


class ChatCompletion(_Object):
    """An answer of /v1/chat/completions, or a chunk of one."""


def get_aviary_backend(verbose: bool | None = None) -> Endpoint:
    """Return the service's URL and key, from AVIARY_URL and AVIARY_TOKEN. Nothing is contacted.

    The result has `backend_url`, `token` and `bearer`. `verbose` prints the URL; by default it is printed
    only if it comes from the environment.
    """
    endpoint = settings.service_endpoint(announce=verbose is None)
    if verbose:
        print(f"Using {endpoint.backend_url}.", file=sys.stderr)
    return endpoint


def models() -> list[str]:
    """Return the ids of the models that are served."""
    return [card["id"] for card in calls.list_models(settings.service_endpoint())]


def metadata(model_id: str) -> Model:
    """Return a model's description, context length and generation settings."""
    return Model(calls.describe_model(settings.service_endpoint(), model_id))


def completions(model: str, prompt: str, use_prompt_format: bool = True, **kwargs: Any) -> Any:
    """Send a prompt to the service, and return a ChatCompletion. `kwargs` go into the request.

    Without `use_prompt_format` it is a Completion, and with `stream=True` an iterator of chunks. A model
    named `openai://NAME` is OpenAI's, and its whole answer is returned as plain text.
    """
    if kwargs.pop("stream", False):
        return stream(model, prompt, use_prompt_format, **kwargs)
    endpoint, name = settings.locate(model, settings.service_endpoint())
    answer = calls.complete(endpoint, name, calls.as_prompt(prompt, chat=use_prompt_format), kwargs)
    if model.startswith(settings.OPENAI_PREFIX):
        return calls.text_of(answer)
    return ChatCompletion(answer) if use_prompt_format else Completion(answer)


def query(model: str, prompt: str, use_prompt_format: bool = True, **kwargs: Any) -> Any:
    """Call `completions`, with a warning that this name is deprecated."""
    warnings.warn("`query` is deprecated. Use `completions`.", DeprecationWarning, stacklevel=2)
    return completions(model, prompt, use_prompt_format, **kwargs)


def stream(
    model: str, prompt: str, use_prompt_format: bool = True, **kwargs: Any
) -> Iterator[ChatCompletion | Completion]:
    """Yield an answer's chunks. The last has `finish_reason` and `usage`; leaving early stops the answer."""
    endpoint, name = settings.locate(model, settings.service_endpoint())
    for chunk in calls.stream(endpoint, name, calls.as_prompt(prompt, chat=use_prompt_format), kwargs):
        yield ChatCompletion(chunk) if use_prompt_format else Completion(chunk)


def run(*model: str, blocking: bool = True, port: int = 8000) -> None:
    """Run `aviary run` for these models, in a process that outlives this program.

    With `blocking`, return once the service is ready, or raise AviaryError if it fails to start.
    """
    arguments = ["run", "--no-blocking", f"--port={port}", *(f"--model={name}" for name in model)]
    if blocking:
        _command(arguments)
    else:
        subprocess.Popen([*_AVIARY, *arguments], stdin=subprocess.DEVNULL, start_new_session=True)


def shutdown() -> None:
    """Let requests finish, and stop this machine's service."""
    _command(["shutdown"])


# The command runs in a process of its own, since starting Ray changes the environment and the signal
# handlers.
_AVIARY = (sys.executable, "-P", "-m", "aviary.cli")


def _command(arguments: list[str]) -> None:
    """Run the `aviary` command and relay its stderr. Raise AviaryError with its message if it fails."""
    stderr = ""
    with subprocess.Popen([*_AVIARY, *arguments], stderr=subprocess.PIPE, text=True) as process:
        for line in process.stderr or ():
            print(line, end="", file=sys.stderr)
            stderr += line
    if process.returncode:
        raise AviaryError(stderr.rpartition("Error: ")[2].strip() or f"`aviary {arguments[0]}` failed.")

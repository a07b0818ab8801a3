"""Implements JetStream's two gRPC methods, Decode and HealthCheck."""

from collections.abc import AsyncIterator, Sequence
from http import HTTPStatus
from typing import Any, Protocol

from google.protobuf.message import DecodeError
from grpc import StatusCode

from aviary.api.call import Call
from aviary.api.failures import as_known_error
from aviary.api.jetstream.stubs import DecodeRequest, DecodeResponse, HealthCheckResponse
from aviary.api.keys import Keyring
from aviary.api.single_model import (
    RANDOM_SETTINGS,
    choose_sampling,
    file_sampling,
    only_model,
    refuse_remote,
    with_adapter,
)
from aviary.config.service import ServiceConfig
from aviary.engine.request import MAX_REQUEST_TOKENS, Request, Tokens
from aviary.errors import AviaryError, BodyTooLarge, ContextTooLong, InvalidRequest, ModelNotFound
from aviary.service.backend import Backend, ModelCard

MAX_SAMPLES = 128

_MAX_DETAILS = 600  # Characters. Clients refuse trailers over 8 KiB, and escaping one takes up to 12 bytes.
_CODES = {
    HTTPStatus.BAD_REQUEST: StatusCode.INVALID_ARGUMENT,
    HTTPStatus.UNAUTHORIZED: StatusCode.UNAUTHENTICATED,
    HTTPStatus.NOT_FOUND: StatusCode.NOT_FOUND,
    HTTPStatus.REQUEST_ENTITY_TOO_LARGE: StatusCode.RESOURCE_EXHAUSTED,
    HTTPStatus.TOO_MANY_REQUESTS: StatusCode.RESOURCE_EXHAUSTED,
    HTTPStatus.SERVICE_UNAVAILABLE: StatusCode.UNAVAILABLE,
}


class Context(Protocol):
    """The methods shared by gRPC's servicer context and Ray Serve's."""

    def invocation_metadata(self) -> Sequence[tuple[str, str]]: ...

    def set_code(self, code: StatusCode) -> None: ...

    def set_details(self, details: str) -> None: ...

    def set_trailing_metadata(self, trailing_metadata: list[tuple[str, str]]) -> None: ...


class Orchestrator:
    """The gRPC servicer, which runs JetStream's requests on the backend's models."""

    def __init__(self, backend: Backend, service: ServiceConfig) -> None:
        self._backend, self._service, self._keyring = backend, service, Keyring(service)

    async def Decode(self, request: bytes, context: Context) -> AsyncIterator[Any]:
        """Authenticate and run a serialized DecodeRequest, and stream the DecodeResponses.

        A failure is not raised: it sets the gRPC status, and one empty response follows.
        """
        call, samples = Call(self._backend, self._service), 1
        metadata = dict(context.invocation_metadata())
        try:
            with call.cleanup:
                call.key = self._keyring.authenticate(
                    self._backend.directory, metadata.get("authorization", "")
                )
                message = _parse_request(request, self._service.max_body_bytes)
                name = metadata.get("model")
                card = call.model(name) if name else only_model(call, "in the metadata, as `model: ID`")
                refuse_remote(card)
                card = with_adapter(call, card, message.lora_adapter_id, "lora_adapter_id")
                await call.admit(card.id)  # Reading the prompt may mean tokenizing it.
                output = await call.start(card.id, await _to_request(message, card, self._backend))
                context.set_trailing_metadata(list(call.headers.items()))
                samples, wants_text = len(output.prepared.jobs), message.HasField("text_content")
                async for index, delta in output:
                    response = _empty_response(samples)
                    sample = response.stream_content.samples[index]
                    sample.token_ids.extend(delta.tokens[:-1] if delta.finish == "stop" else delta.tokens)
                    sample.text = delta.text if wants_text else ""
                    yield response
        except Exception as error:
            _set_error_status(context, as_known_error(error))
            # Serve passes a status on only with a message, or with an exception, which it would log.
            yield _empty_response(samples)

    async def HealthCheck(self, request: bytes, context: Context) -> Any:
        """Report whether the model in the metadata, or else any model, is healthy.

        Like /health, it needs no key and wakes no model.
        """
        cards, name = self._backend.models(), dict(context.invocation_metadata()).get("model")
        if name and name not in cards:
            _set_error_status(context, ModelNotFound("There is no such model."))
        is_live = any(card.healthy for card in cards.values() if not name or card.id == name)
        return HealthCheckResponse(is_live=is_live)


def _parse_request(request: bytes, limit: int) -> Any:
    """Parse and validate a serialized DecodeRequest of at most `limit` bytes."""
    if len(request) > limit:
        raise BodyTooLarge(f"The message is larger than the limit of {limit:,} bytes. Send less at a time.")
    try:
        message = DecodeRequest.FromString(request)
    except DecodeError:
        raise InvalidRequest("The message is not a DecodeRequest.") from None
    if not message.WhichOneof("content"):
        raise InvalidRequest("Set text_content or token_content. Clients before JetStream 0.2.2 cannot.")
    if message.max_tokens < 0:
        raise InvalidRequest("max_tokens must not be negative.")
    if not 0 <= message.num_samples <= MAX_SAMPLES:
        raise InvalidRequest(f"num_samples must be between 0 and {MAX_SAMPLES}.")
    if (count := len(message.token_content.token_ids)) > MAX_REQUEST_TOKENS:
        raise ContextTooLong(f"A request may have {MAX_REQUEST_TOKENS:,} tokens, and this one has {count:,}.")
    return message


async def _to_request(message: Any, card: ModelCard, backend: Backend) -> Request:
    """Convert a DecodeRequest to the internal request.

    It is greedy, unless it asks for several samples or the model file has sampling settings.
    """
    settings = file_sampling(card)
    at_random = bool(settings.keys() & RANDOM_SETTINGS) and settings.get("temperature") != 0
    given = {"max_tokens": message.max_tokens} if message.max_tokens else {}
    return Request(
        prompts=(await _read_prompt(message, card.id, backend),),
        param=message.WhichOneof("content"),
        choices=message.num_samples or 1,
        sampling=choose_sampling(card, given, at_random=at_random or message.num_samples > 1),
    )


async def _read_prompt(message: Any, model: str, backend: Backend) -> str | Tokens:
    """Return a DecodeRequest's prompt, as text or tokens, such that it never gets a second BOS token.

    Text with `has_bos` is tokenized here. Tokens without it get the model's BOS if they lack one.
    """
    if message.HasField("text_content"):
        text: str = message.text_content.text
        return await backend.tokenize(model, text, False) if message.has_bos else text
    tokens = tuple(message.token_content.token_ids)
    bos = () if message.has_bos else (await backend.tokenize(model, "", True))[:1]
    return tokens if tokens[:1] == bos else bos + tokens


def _empty_response(samples: int) -> Any:
    """Return a DecodeResponse with this many empty samples."""
    return DecodeResponse(stream_content={"samples": [{}] * samples})


def _set_error_status(context: Context, error: AviaryError) -> None:
    """Set the gRPC call's status code, details and trailing metadata from the error."""
    context.set_code(_CODES.get(error.status, StatusCode.INTERNAL))
    context.set_details(str(error)[:_MAX_DETAILS])
    context.set_trailing_metadata(list(error.headers.items()))

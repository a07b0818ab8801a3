"""Messages as MessagePack. One is plain data, a record of ours, an error, or a tuple of those."""

import sys
from dataclasses import is_dataclass
from functools import cache
from pathlib import Path
from typing import Any

import msgspec
from msgspec import msgpack
from pydantic import BaseModel

from aviary import errors
from aviary.config.schema import SamplingDefaults
from aviary.errors import AviaryError

_PLAIN, _TUPLE, _ERROR, _ESCAPED = "plain", "tuple", "error", "escaped"
_LONG_INTEGER, _BROKEN_TEXT = 1, 2


def _flatten(value: Any) -> Any:
    """Convert a value that msgspec cannot encode (a model, error, range or path) to plain data."""
    match value:
        case BaseModel():
            return value.model_dump(exclude_unset=True)
        case AviaryError():
            known = next(kind for kind in type(value).__mro__ if kind.__module__ == errors.__name__)
            return known.__name__, str(value), value.param, value.headers
        case range():
            return value.start, value.stop
        case Path():
            return str(value)
    raise TypeError(f"A {type(value).__name__} is not plain data.")


def _restore(kind: Any, value: Any) -> Any:
    """Rebuild a pydantic model, error, range or path of the type `kind` from its plain msgpack data."""
    if issubclass(kind, BaseModel):
        # A protocol may have built sampling settings that a request could not give.
        return kind.unchecked(value) if kind is SamplingDefaults else kind.model_validate(value)
    if issubclass(kind, AviaryError):
        name, message, param, headers = value
        return getattr(errors, name)(message, param=param, headers=headers)
    return range(*value) if kind is range else kind(value)


@cache
def _name_of(kind: type) -> str:
    """Return the tag under which a type of message is sent."""
    if issubclass(kind, AviaryError):
        return _ERROR
    return f"{kind.__module__}:{kind.__name__}" if kind.__module__.startswith("aviary.") else _PLAIN


@cache
def _decoder(name: str) -> msgpack.Decoder[Any]:
    """Return the msgpack decoder for a message's type tag.

    Raise DecodeError unless it is a built-in tag, or names a record class in an imported Aviary module.
    """
    kinds: dict[str, Any] = {_PLAIN: Any, _ERROR: AviaryError, _TUPLE: list[msgspec.Raw]}
    if not (kind := kinds.get(name)):
        module, _, attribute = name.partition(":")
        kind = vars(sys.modules[module]).get(attribute) if module in sys.modules else None
        if not (
            module.startswith("aviary.")
            and (is_dataclass(kind) or hasattr(kind, "_fields") or hasattr(kind, "model_fields"))
        ):
            raise msgspec.DecodeError(f"{name} is not a kind of message.")
    return msgpack.Decoder(kind, dec_hook=_restore)


_encode = msgpack.Encoder(enc_hook=_flatten).encode
_split = msgpack.Decoder(tuple[str, msgspec.Raw]).decode


def encode(message: object) -> bytes:
    """Serialize a message to msgpack, tagged with its type's name."""
    if type(message) is tuple:
        return _encode((_TUPLE, [msgspec.Raw(encode(part)) for part in message]))
    name = _name_of(type(message))  # type: ignore[arg-type]
    try:
        return _encode((name, message))
    except (OverflowError, UnicodeEncodeError):
        plain = msgspec.to_builtins(message, builtin_types=[bytes], enc_hook=_flatten)
        return _encode((_ESCAPED, (name, _escape(plain))))


def decode(payload: Any) -> Any:
    """Deserialize a message that `encode` wrote."""
    name, content = _split(payload)
    if name == _ESCAPED:
        name, plain = msgpack.decode(content, ext_hook=_unescape)
        return msgspec.convert(plain, _decoder(name).type, dec_hook=_restore)
    message = _decoder(name).decode(content)
    return tuple(map(_decode_part, message)) if name == _TUPLE else message


def _decode_part(payload: msgspec.Raw) -> Any:
    """Decode one element of a tuple message.

    A value of the wrong type is returned as an InvalidRequest, not raised, so that the shared channel
    survives.
    """
    try:
        return decode(payload)
    except msgspec.ValidationError as error:
        return errors.InvalidRequest(f"A value has the wrong type: {error}.")


def _escape(value: Any) -> Any:
    """Return plain data with integers over 63 bits and non-ASCII texts wrapped as msgpack extensions.

    MessagePack cannot hold huge integers, which a user's schema may have, or lone surrogates, which a Python
    caller's text may have.
    """
    match value:
        case dict():
            return {key: _escape(item) for key, item in value.items()}
        case list() | tuple():
            return tuple(map(_escape, value))
        case int() if value.bit_length() > 63:
            return msgpack.Ext(_LONG_INTEGER, hex(value).encode())
        case str() if not value.isascii():
            return msgpack.Ext(_BROKEN_TEXT, value.encode(errors="surrogatepass"))
    return value


def _unescape(code: int, data: memoryview) -> int | str:
    """Decode a long integer or a text that `_escape` wrapped."""
    return int(bytes(data), 16) if code == _LONG_INTEGER else str(data, errors="surrogatepass")

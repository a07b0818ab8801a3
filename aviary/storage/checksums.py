"""Wraps stored JSON with a checksum, so that a file that is cut or has a changed byte is never believed.

The result is JSON too: {"crc32": "8 hex digits", "content": ...}. The checksum covers the content's bytes.
"""

import re
import zlib
from typing import IO

from aviary.storage.store import Damaged

_ENVELOPE = re.compile(rb'\{"crc32": "([0-9a-f]{8})", "content": (.*)\}\n', re.DOTALL)
_PIECE_BYTES = 1 << 20


def add_checksum(content: bytes) -> bytes:
    """Wrap JSON in an envelope that holds its CRC-32."""
    return b'{"crc32": "%08x", "content": %s}\n' % (zlib.crc32(content), content)


def verify_checksum(name: str, stored: bytes) -> bytes:
    """Return the content that `add_checksum` was given, or raise `Damaged` for the file `name`."""
    found = _ENVELOPE.fullmatch(stored)
    if not found or int(found[1], 16) != zlib.crc32(found[2]):
        raise Damaged(name)
    return found[2]


def verify_checksum_if_any(name: str, stored: bytes) -> bytes:
    """Unwrap and verify a file that has a checksum, or return one that has none as it is.

    Earlier releases wrote none. The caller must check the content's shape, since a damaged envelope passes
    for such a file.
    """
    return verify_checksum(name, stored) if stored.startswith(b'{"crc32"') else stored


def file_checksum(file: IO[bytes]) -> int:
    """Return the CRC-32 of a whole file, and rewind it."""
    file.seek(0)
    checksum = 0
    while piece := file.read(_PIECE_BYTES):
        checksum = zlib.crc32(piece, checksum)
    file.seek(0)
    return checksum

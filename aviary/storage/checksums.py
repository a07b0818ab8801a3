"""Wraps stored JSON with a checksum, so that a file that is cut or has a changed byte is never believed.

The result is JSON too: {"crc32": "8 hex digits", "content": ...}. The checksum covers the content's bytes.
"""

import re
import zlib

from aviary.storage.store import Damaged

_ENVELOPE = re.compile(rb'\{"crc32": "([0-9a-f]{8})", "content": (.*)\}\n', re.DOTALL)


def add_checksum(content: bytes) -> bytes:
    return b'{"crc32": "%08x", "content": %s}\n' % (zlib.crc32(content), content)


def verify_checksum(name: str, stored: bytes) -> bytes:
    """Return the content that `add_checksum` was given, or raise `Damaged` for the file `name`."""
    found = _ENVELOPE.fullmatch(stored)
    if not found or int(found[1], 16) != zlib.crc32(found[2]):
        raise Damaged(name)
    return found[2]

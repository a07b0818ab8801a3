"""Which keys open the service just now: the environment's, the key file's, and those of `aviary keys`."""

import logging
import time
from collections.abc import Mapping
from functools import cache
from pathlib import Path

from aviary.api.records import annotate
from aviary.config.service import ApiKey, Directory, ServiceConfig, digest_key, read_key_file
from aviary.errors import BadKey, SetupError

logger = logging.getLogger(__name__)

_LOOK_S = 0.5


class _WatchedFile:
    """A file that cannot be read changes nothing: it may be half saved."""

    def __init__(self, path: Path) -> None:
        self._path, self._looked = path, 0.0
        self._stamp: object = None
        self._keys: tuple[ApiKey, ...] | None = None

    def keys(self) -> tuple[ApiKey, ...] | None:
        """None until it has been read."""
        if time.monotonic() - self._looked > _LOOK_S:
            self._looked = time.monotonic()
            self._look()
        return self._keys

    def _look(self) -> None:
        try:
            status = self._path.stat()
        except OSError:
            status = None
        stamp = status and (status.st_ino, status.st_mtime_ns, status.st_size)
        is_being_saved = status and not status.st_size and abs(time.time() - status.st_mtime) < _LOOK_S
        if stamp != self._stamp and not is_being_saved:
            self._stamp = stamp
            try:
                self._keys = read_key_file(self._path, may_be_empty=True)
            except SetupError as error:
                logger.error("The keys stay as they were. %s", error)


_watched = cache(_WatchedFile)


class Keyring:
    def __init__(self, service: ServiceConfig) -> None:
        self._service = service
        self._sources: tuple[object, object] = (None, None)
        self._by_digest: dict[bytes, ApiKey] = {}

    def keys(self, directory: Directory) -> Mapping[bytes, ApiKey] | None:
        """None if the service asks for no key."""
        service = self._service
        if not (service.keys or directory.is_locked):
            return None
        in_file = _watched(service.key_file).keys() if service.key_file else None
        if in_file is not self._sources[0] or directory is not self._sources[1]:
            own = service.keys if in_file is None else (*service.other_keys, *in_file)
            self._sources, self._by_digest = (
                (in_file, directory),
                {key.digest: key for key in (*directory.keys, *own)},
            )
        return self._by_digest

    def authenticate(self, directory: Directory, *authorizations: str) -> ApiKey | None:
        """The first that holds a key counts."""
        if (keys := self.keys(directory)) is None:
            return None
        parts = [each.partition(" ") for each in authorizations]
        tokens = [token.strip() for scheme, _, token in parts if scheme.lower() == "bearer"]
        key = next(filter(None, (keys.get(digest_key(token.encode("latin-1"))) for token in tokens)), None)
        if key:
            annotate(key=key.name)
        if key and not key.has_expired:
            return key
        problem = (
            "The API key is not valid."
            if any(token for _, _, token in parts)
            else "This service needs an API key."
        )
        advice = (
            "The API key has expired. Ask for a new one."
            if key
            else f"{problem} Send it as `Authorization: Bearer KEY`."
        )
        raise BadKey(advice, headers={"www-authenticate": "Bearer"})

"""Finds the API key, or the admin credential, in a request's headers."""

import hmac
from collections.abc import Mapping

from aviary.api.records import annotate
from aviary.config.service import ADMIN_VARIABLE, ApiKey, Directory, ServiceConfig, digest_key
from aviary.errors import BadKey, Forbidden, NotFound

_CHALLENGE = {"www-authenticate": "Bearer"}


def _bearer_digests(authorizations: tuple[str, ...]) -> list[bytes]:
    """Return the digest of each bearer token in these Authorization values."""
    parts = (value.partition(" ") for value in authorizations)
    tokens = (token.strip() for scheme, _, token in parts if scheme.lower() == "bearer")
    return [digest_key(token.encode("latin-1")) for token in tokens if token]


def _is_among(digest: bytes | None, given: list[bytes]) -> bool:
    """Return whether `digest` is one of `given`, comparing in constant time."""
    return digest is not None and any(hmac.compare_digest(digest, each) for each in given)


class Keyring:
    """Checks a request's API key or admin credential."""

    def __init__(self, service: ServiceConfig) -> None:
        self._service = service
        self._indexed: tuple[ApiKey, ...] = ()
        self._by_digest: dict[bytes, ApiKey] = {}

    def keys(self, directory: Directory) -> Mapping[bytes, ApiKey] | None:
        """Return the valid API keys by their SHA-256 digests, or None if the service requires no key."""
        if not (directory.is_guarded or self._service.has_keys):
            return None
        if directory.keys is not self._indexed:
            self._indexed, self._by_digest = directory.keys, {key.digest: key for key in directory.keys}
        return self._by_digest

    def authenticate(self, directory: Directory, *authorizations: str) -> ApiKey | None:
        """Return the API key in these Authorization values, or None if the service asks for no key.

        Raise BadKey for a missing, unknown or expired key, and for an admin credential.
        """
        if self.is_admin(*authorizations):
            raise BadKey("An admin credential cannot use the models. Send an API key.", headers=_CHALLENGE)
        if (keys := self.keys(directory)) is None:
            return None
        if not (key := next(filter(None, map(keys.get, _bearer_digests(authorizations))), None)):
            is_given = any(value.partition(" ")[2] for value in authorizations)
            problem = "The API key is not valid." if is_given else "This service needs an API key."
            raise BadKey(f"{problem} Send it as `Authorization: Bearer KEY`.", headers=_CHALLENGE)
        annotate(key=key.name)
        if key.has_expired:
            raise BadKey("The API key has expired. Ask for a new one.", headers=_CHALLENGE)
        return key

    def is_admin(self, *authorizations: str) -> bool:
        """Return whether these Authorization values hold the admin key or the read-only admin key."""
        service, given = (
            self._service,
            _bearer_digests(authorizations) if self._service.has_admin_routes else [],
        )
        return _is_among(service.admin_digest, given) or _is_among(service.admin_read_digest, given)

    def authenticate_admin(self, *authorizations: str, is_change: bool) -> None:
        """Raise unless the headers hold an admin credential, which for a change must be able to write."""
        if not self._service.has_admin_routes:
            raise NotFound(f"The admin routes are off. Start the service with {ADMIN_VARIABLE} set.")
        if not self.is_admin(*authorizations):
            raise BadKey(
                f"Send the service's {ADMIN_VARIABLE} as `Authorization: Bearer KEY`.", headers=_CHALLENGE
            )
        if is_change and not _is_among(self._service.admin_digest, _bearer_digests(authorizations)):
            raise Forbidden(f"This credential can only read. A change needs {ADMIN_VARIABLE}.")

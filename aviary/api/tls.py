"""The API's TLS certificate. A renewed one is used from the next connection on."""

import logging
import ssl
from pathlib import Path
from typing import Any, NamedTuple

from aviary.config.service import ServiceConfig
from aviary.errors import SetupError

logger = logging.getLogger(__name__)


class _Pair(NamedTuple):
    context: ssl.SSLContext
    key: bytes
    chain: bytes


class Certificate:
    """A TLS certificate that is reloaded when its files change.

    Creating one raises SetupError if the files are unusable. After a bad reload, the last good pair stays.
    """

    def __init__(self, chain: Path, key: Path) -> None:
        self._chain, self._key = chain, key
        self._stamp = self._file_stamps()
        self._pair = self._load()

    def server_context(self) -> ssl.SSLContext:
        def use_current(connection: Any, *_: object) -> None:
            connection.context = self._current().context

        context = ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
        context.sni_callback = use_current  # It is called for clients that name no server too.
        return context

    def grpc_credentials(self) -> Any:
        import grpc

        def configuration() -> Any:
            pair = self._current()
            return grpc.ssl_server_certificate_configuration([(pair.key, pair.chain)])

        return grpc.dynamic_ssl_server_credentials(configuration(), configuration)

    def _current(self) -> _Pair:
        if (stamp := self._file_stamps()) != self._stamp:
            self._stamp = stamp
            try:
                self._pair = self._load()
            except SetupError as error:
                logger.warning("The last good certificate stays in use. %s", error)
        return self._pair

    def _file_stamps(self) -> object:
        try:
            return [(each.st_ino, each.st_ctime_ns, each.st_size) for each in map(Path.stat, self._files)]
        except OSError:
            return None

    @property
    def _files(self) -> tuple[Path, Path]:
        return self._key, self._chain

    def _load(self) -> _Pair:
        def refuse_password() -> str:  # OpenSSL would ask for it on the terminal.
            raise SetupError(f"{self._key} needs a password. Decrypt it with `openssl pkey`.")

        context = ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
        try:
            pair = _Pair(context, *map(Path.read_bytes, self._files))
            context.load_cert_chain(self._chain, self._key, refuse_password)
        except ssl.SSLError as error:
            if error.reason in ("KEY_VALUES_MISMATCH", "NO_CERTIFICATE_ASSIGNED"):
                raise SetupError(f"{self._key} is not the key of the certificate {self._chain}.") from None
            raise SetupError(
                f"TLS needs a certificate in {self._chain} and its private key in {self._key}, both as PEM. "
                f"Check --tls-cert and --tls-key. OpenSSL says: {error.reason or 'not PEM'}."
            ) from None
        except OSError as error:
            raise SetupError(f"{error.filename}: {error.strerror}. Check --tls-cert and --tls-key.") from None
        return pair


def open_certificate(settings: ServiceConfig) -> Certificate | None:
    """Return the service's certificate, if it has TLS. Raises SetupError if that cannot be used."""
    if not settings.tls_cert:
        return None
    return Certificate(Path(settings.tls_cert), Path(settings.tls_key or settings.tls_cert))

"""The API's TLS certificate. A renewed one is used from the next connection on."""

import logging
import ssl
from pathlib import Path
from typing import Any, NamedTuple

from aviary.config.service import ServiceConfig
from aviary.errors import SetupError

logger = logging.getLogger(__name__)


class _Pair(NamedTuple):
    """A loaded certificate: its SSL context, and its private key and chain as PEM."""

    context: ssl.SSLContext
    key: bytes
    chain: bytes


class Certificate:
    """A TLS certificate that is reloaded when its files change.

    Creating one raises SetupError if the files are unusable. After a bad reload, the last good pair stays.
    """

    def __init__(self, chain: Path, key: Path) -> None:
        """Load the PEM files of a certificate chain and its private key, or raise SetupError."""
        self._chain, self._key = chain, key
        self._stamp = self._file_stamps()
        self._pair = self._load()

    def server_context(self) -> ssl.SSLContext:
        """Return an SSL context that gives each new connection the current certificate."""

        def use_current(connection: Any, *_: object) -> None:
            """Switch a connection to the current certificate, during its handshake."""
            connection.context = self._current().context

        context = ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
        context.sni_callback = use_current  # It is called for clients that name no server too.
        return context

    def grpc_credentials(self) -> Any:
        """Return gRPC server credentials that give each new connection the current certificate."""
        import grpc

        def configuration() -> Any:
            """Return the current key and chain in gRPC's form."""
            pair = self._current()
            return grpc.ssl_server_certificate_configuration([(pair.key, pair.chain)])

        return grpc.dynamic_ssl_server_credentials(configuration(), configuration)

    def _current(self) -> _Pair:
        """Return the certificate, reloading it first if its files have changed."""
        if (stamp := self._file_stamps()) != self._stamp:
            self._stamp = stamp
            try:
                self._pair = self._load()
            except SetupError as error:
                logger.warning("The last good certificate stays in use. %s", error)
        return self._pair

    def _file_stamps(self) -> object:
        """Return a value that changes whenever either file does, or None if one is unreadable."""
        try:
            return [(stat.st_ino, stat.st_ctime_ns, stat.st_size) for stat in map(Path.stat, self._files)]
        except OSError:
            return None

    @property
    def _files(self) -> tuple[Path, Path]:
        """The paths of the private key and of the chain."""
        return self._key, self._chain

    def _load(self) -> _Pair:
        """Read and check the certificate and its key, or raise a SetupError that says what to fix."""

        def refuse_password() -> str:
            """Raise for an encrypted key. OpenSSL would otherwise prompt on the terminal."""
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

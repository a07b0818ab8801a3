"""How the managing commands reach an embedded service: one command on each channel."""

from contextlib import closing
from pathlib import Path
from typing import cast

from aviary.cluster.records import EMBEDDED, ServiceRecord
from aviary.errors import AviaryError, SetupError
from aviary.service.control import Command, Drain, Result, local_actor
from aviary.workers.channel import Address, BlockingSocketChannel

CONTROL_HOST = "127.0.0.1"


class SocketControl:
    def __init__(self, record: ServiceRecord) -> None:
        """Read the control port and secret of the embedded service in `record`, without connecting."""
        port = int(record.address.removeprefix(EMBEDDED))
        try:
            self._address = Address(CONTROL_HOST, port, Path(record.token_path).read_bytes())
        except OSError as error:
            raise SetupError(f"{record.token_path}: {error.strerror}. Manage it as its own user.") from None

    def run(self, command: Command[Result]) -> Result:
        """Send a command over a new connection, and return its result or raise its error."""
        try:
            with closing(BlockingSocketChannel(self._address)) as channel:
                channel.send((command, local_actor()))
                answer = next(iter(channel))
        except (OSError, StopIteration):
            raise SetupError("The service stopped before it answered.") from None
        if isinstance(answer, AviaryError):
            raise answer
        return cast(Result, answer)

    def shut_down(self, drain_s: float | None) -> None:
        """Let requests finish for up to `drain_s` seconds, and end the service."""
        self.run(Drain(drain_s, then_stop=True))

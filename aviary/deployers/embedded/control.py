"""How `aviary status`, `apply`, `remove` and `shutdown` reach an embedded service: a call on each channel."""

from collections.abc import Callable
from concurrent.futures import Future, ThreadPoolExecutor, wait
from contextlib import closing
from pathlib import Path
from typing import Any

from aviary.cluster.records import EMBEDDED, ServiceRecord
from aviary.cluster.version import ModelVersion
from aviary.errors import AviaryError, SetupError
from aviary.workers.channel import Address, BlockingSocketChannel

CONTROL_HOST = "127.0.0.1"
_POLL_S = 0.1

Status = dict[str, Any]


def await_watching(work: Future[Any], status: Callable[[], Status], watch: Callable[[Status], None]) -> Any:
    while not wait([work], _POLL_S).done:
        watch(status())
    watch(status())
    return work.result()


class RemoteService:
    """It has the methods of a cluster's `Service`."""

    def __init__(self, record: ServiceRecord) -> None:
        port = int(record.address.removeprefix(EMBEDDED))
        try:
            self._address = Address(CONTROL_HOST, port, Path(record.token_path).read_bytes())
        except OSError as error:
            raise SetupError(f"{record.token_path}: {error.strerror}. Manage it as its own user.") from None

    def status(self) -> Status:
        return dict(self._call("status"))

    def versions(self) -> list[ModelVersion]:
        return list(self._call("versions"))

    def apply(self, version: ModelVersion, *, force: bool, watch: Callable[[Status], None]) -> str:
        with ThreadPoolExecutor(1) as caller:
            return str(await_watching(caller.submit(self._call, "apply", version, force), self.status, watch))

    def remove(self, model: str) -> None:
        self._call("remove", model)

    def administer(self, command: str, *arguments: Any) -> Any:
        return self._call("administer", command, *arguments)

    def drain(self, timeout_s: float | None) -> None:
        self._call("drain", timeout_s)

    def delete(self) -> None:
        self._call("delete")

    def leave(self) -> None:
        """There is no connection to end."""

    def _call(self, *message: object) -> Any:
        try:
            with closing(BlockingSocketChannel(self._address)) as channel:
                channel.send(message)
                answer = next(iter(channel))
        except (OSError, StopIteration):
            raise SetupError("The service stopped before it answered.") from None
        if isinstance(answer, AviaryError):
            raise answer
        return answer

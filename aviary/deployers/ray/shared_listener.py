"""Where routers take connections themselves, so that Serve's proxy is not on a request's way."""

import socket
import threading
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import NamedTuple

from aviary.addresses import listening_socket


class SharedListener(NamedTuple):
    host: str
    port: int
    keeper: str = ""  # A Unix socket that hands out the listener. With none, each router binds the port.

    def open(self) -> socket.socket:
        """Return the listening socket, received over the Unix socket `keeper`.

        With no `keeper`, bind the port anew, shared with the other routers.
        """
        if not self.keeper:
            return listening_socket(self.host, self.port, is_shared=True)
        with socket.socket(socket.AF_UNIX) as line:
            line.connect(self.keeper)
            return socket.socket(fileno=socket.recv_fds(line, 1, 1)[1][0])


@contextmanager
def sharing_listener(host: str, port: int, folder: Path) -> Iterator[SharedListener]:
    """Listen on a port, and hand that socket to routers over a Unix socket in a private `folder`.

    The listener outlives any router, so new connections wait for the next one.
    """

    def hand_out() -> None:
        """Send the listening socket to each process that connects to the Unix socket, until that closes."""
        while keeper.fileno() >= 0:
            with suppress(OSError), keeper.accept()[0] as line:
                socket.send_fds(line, [b"."], [listener.fileno()])

    shared = SharedListener(host, port, str(folder / "socket"))
    with (
        listening_socket(host, port) as listener,
        socket.create_server(shared.keeper, family=socket.AF_UNIX) as keeper,
    ):
        threading.Thread(target=hand_out, name="listener", daemon=True).start()
        yield shared

"""Hosts and ports, in IPv4 or IPv6."""

import ipaddress
import socket

BACKLOG = 4096


def is_loopback(host: str) -> bool:
    """Return whether `host` is a loopback address or "localhost". No other name is resolved."""
    try:
        return ipaddress.ip_address(host).is_loopback
    except ValueError:
        return host == "localhost"


def with_port(host: str, port: int | str) -> str:
    """Return HOST:PORT, with an IPv6 host in brackets."""
    return f"[{host}]:{port}" if ":" in host else f"{host}:{port}"


def url_of(host: str, port: int, scheme: str = "http") -> str:
    """Return the URL at which this machine reaches a server. A wildcard host becomes loopback."""
    host = {"0.0.0.0": "127.0.0.1", "::": "::1"}.get(host, host)
    return f"{scheme}://{with_port(host, port)}"


def listening_socket(host: str, port: int, *, is_shared: bool = False) -> socket.socket:
    """Open a listening TCP socket. With `is_shared`, several processes may bind the port."""
    family = socket.AF_INET6 if ":" in host else socket.AF_INET
    return socket.create_server((host, port), family=family, backlog=BACKLOG, reuse_port=is_shared)

"""A real nginx, with the configuration that we ship."""

import getpass
import grp
import os
import shutil
import socket
import subprocess
from contextlib import contextmanager, suppress

import pytest

from tests.support.paths import ROOT
from tests.support.service import eventually, free_port

needs_nginx = pytest.mark.skipif(not shutil.which("nginx"), reason="needs nginx on the PATH")


def for_one(url):
    """Return the `http` block's part of the configuration, and the `server` block's."""
    return "", (ROOT / "deploy/nginx/aviary.conf").read_text().replace("http://127.0.0.1:8000", url)


def for_two(*urls):
    upstream, location = (
        (ROOT / f"deploy/nginx/replicas-{name}.conf").read_text() for name in ("http", "server")
    )
    for shipped, url in zip(("10.0.0.1:8000", "10.0.0.2:8000"), urls, strict=True):
        upstream = upstream.replace(shipped, url.removeprefix("http://"))
    return upstream, location


@contextmanager
def running_nginx(folder, upstream, location):
    """Yield the URL below which the service is."""
    port, kinds = free_port(), ("client_body", "proxy", "fastcgi", "uwsgi", "scgi")
    temporary = "".join(f"{kind}_temp_path {folder};" for kind in kinds)
    (folder / "nginx.conf").write_text(
        f"user {getpass.getuser()} {grp.getgrgid(os.getgid()).gr_name};"
        f"daemon off; master_process off; pid {folder}/pid; events {{}}"
        f"http {{ access_log off; {temporary}\n{upstream}\n"
        f"server {{ listen 127.0.0.1:{port};\n{location} }} }}"
    )

    def listens():
        with suppress(OSError), socket.create_connection(("127.0.0.1", port)):
            return True

    with subprocess.Popen(["nginx", "-e", "stderr", "-c", folder / "nginx.conf"]) as nginx:
        try:
            eventually(listens)
            yield f"http://127.0.0.1:{port}/llm"
        finally:
            nginx.kill()

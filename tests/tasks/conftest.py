"""One embedded service, with a model for each thing but text."""

import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

import pytest

from tests.support.checkpoints import RERANKER, WHISPER, download
from tests.support.engines import model_file
from tests.support.seeing import make_seeing, picture, saved
from tests.support.service import Service, with_faults


@pytest.fixture(scope="package")
def hosts():
    """Two hosts of images, of which the service may use the first. Each lists its requests in `paths`."""

    class Handler(BaseHTTPRequestHandler):
        def do_GET(self):
            self.server.paths.append(self.path)
            _, _, onward = self.path.partition("?to=")
            self.send_response(302 if onward else 200)
            self.send_header("Location", onward)
            self.end_headers()
            self.wfile.write(saved(picture(0)))

        def log_message(self, *_):
            pass

    servers = [ThreadingHTTPServer(("127.0.0.1", 0), Handler) for _ in range(2)]
    for server in servers:
        server.paths, server.url = [], f"http://127.0.0.1:{server.server_port}/a.png"
        threading.Thread(target=server.serve_forever, daemon=True).start()
    yield servers
    for server in servers:
        server.shutdown()


@pytest.fixture(scope="package")
def service(tmp_path_factory, hosts):
    make_seeing(seeing := tmp_path_factory.mktemp("seeing"), "qwen3_vl")
    models = [
        model_file(seeing, "eye", runtime_env=with_faults()),
        model_file(download(RERANKER), "ranker"),
        model_file(download(WHISPER), "ear"),
    ]
    with Service(tmp_path_factory.mktemp("service")) as service:
        yield service.start(
            *models, flags=["--embedded", "--image-host", f"127.0.0.1:{hosts[0].server_port}"]
        )

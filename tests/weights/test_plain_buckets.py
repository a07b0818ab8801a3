"""Stores that speak only the older part of S3, as GCS does."""

import io
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

from aviary.storage.s3_store import S3Store
from tests.support.s3 import CREDENTIALS


class PlainBucket(BaseHTTPRequestHandler):
    protocol_version = "HTTP/1.1"

    def answer(self, status, body=""):
        self.send_response_only(status)
        self.send_header("content-length", len(body))
        self.end_headers()
        self.wfile.write(body.encode())

    def do_PUT(self):
        content = self.rfile.read(int(self.headers["content-length"]))
        if any("checksum" in name.lower() for name in self.headers):
            return self.answer(400)
        self.server.objects[self.path.removeprefix("/owls/")] = content
        return self.answer(200)

    def do_GET(self):
        listed = "".join(f"<Contents><Key>{key}</Key></Contents>" for key in self.server.objects)
        self.answer(200, f"<ListBucketResult>{listed}</ListBucketResult>")

    def do_POST(self):
        self.rfile.read(int(self.headers["content-length"]))
        self.answer(501)

    def do_DELETE(self):
        del self.server.objects[self.path.removeprefix("/owls/")]
        self.answer(204)


def test_uploads_carry_no_checksum_and_a_folder_is_deleted_key_by_key(monkeypatch):
    with ThreadingHTTPServer(("127.0.0.1", 0), PlainBucket) as server:
        server.objects = {}
        threading.Thread(target=server.serve_forever, daemon=True).start()
        for name, value in (
            CREDENTIALS | {"AWS_ENDPOINT_URL": f"http://127.0.0.1:{server.server_port}"}
        ).items():
            monkeypatch.setenv(name, value)
        store = S3Store("s3://owls")
        for name in "ab":
            store.put(f"nest/{name}", io.BytesIO(name.encode()))
        assert server.objects == {"nest/a": b"a", "nest/b": b"b"}
        store.delete_folder("nest")
        assert server.objects == {}
        server.shutdown()

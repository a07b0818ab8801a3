"""A Hugging Face Hub on loopback."""

import json
import threading
import time
from contextlib import contextmanager
from hashlib import sha256
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from unittest.mock import Mock

from huggingface_hub import _tree_cache, constants

COMMIT, OLD_COMMIT = "a" * 40, "b" * 40


@contextmanager
def running_hub(folder, old_folder=None):
    """Every repository acme/gated* has the folders' files at the two commits, and needs the token hf_right.

    `paths` lists the requests, and `main` is the commit of that branch.
    """

    class Handler(BaseHTTPRequestHandler):
        def do_GET(self):
            path = self.path.partition("?")[0]
            server.paths.append(path)
            commit = (
                OLD_COMMIT
                if "/old" in path or OLD_COMMIT in path
                else COMMIT
                if COMMIT in path
                else server.main
            )
            repo = old_folder if old_folder and commit == OLD_COMMIT else folder
            if server.busy_for and path.startswith("/api/"):
                server.busy_for -= 1
                self.answer(429, b"", {"Retry-After": 0})
            elif server.trouble:
                self.answer(*server.trouble, {})
            elif "acme/gated" not in path:
                self.answer(404, b"", {"X-Error-Code": "RepoNotFound"})
            elif self.headers["authorization"] != "Bearer hf_right":
                self.answer(403, b"", {"X-Error-Code": "GatedRepo"})
            elif "/revision/none" in path:
                self.answer(404, b"", {"X-Error-Code": "RevisionNotFound"})
            elif "/tree/" in path:
                sizes = {file.name: file.stat().st_size for file in repo.iterdir()}
                sizes |= dict.fromkeys(server.also_listed, 0)
                files = [{"type": "file", "path": name, "size": sizes[name], "oid": ""} for name in sizes]
                self.answer(200, json.dumps(files).encode(), {})
            elif path.startswith("/api/"):
                self.answer(200, json.dumps({"id": "acme/gated", "sha": commit}).encode(), {})
            else:
                content = (repo / path.rpartition("/")[2]).read_bytes()
                self.answer(
                    200, content, {"X-Repo-Commit": commit, "ETag": f'"{sha256(content).hexdigest()}"'}
                )

        do_HEAD = do_GET

        def answer(self, status, body, headers):
            self.send_response(status)
            for name, value in (headers | {"Content-Length": len(body)}).items():
                self.send_header(name, str(value))
            self.end_headers()
            self.wfile.write(body if self.command == "GET" else b"")

        def log_message(self, *_):
            pass

    class Server(ThreadingHTTPServer):
        request_queue_size = 64  # Files are fetched several at a time.

        def reset(self):
            self.paths, self.trouble, self.also_listed, self.busy_for, self.main = [], None, [], 0, COMMIT

    with Server(("127.0.0.1", 0), Handler) as server:
        server.reset()
        threading.Thread(target=server.serve_forever, args=[0.02], daemon=True).start()
        try:
            yield server
        finally:
            server.shutdown()


def use_hub(hub, cache, monkeypatch):
    """Point this process at the Hub, as if it had just started. Its library has long read its settings."""
    monkeypatch.setattr(constants, "HF_HUB_CACHE", str(cache))
    monkeypatch.setattr(constants, "HF_HUB_OFFLINE", False)
    monkeypatch.setattr(_tree_cache, "_IN_MEMORY_TREE_CACHE", {})
    monkeypatch.setenv("HF_ENDPOINT", f"http://127.0.0.1:{hub.server_port}")
    monkeypatch.setenv("HF_TOKEN", "hf_right")
    monkeypatch.setattr("huggingface_hub.utils._http.time", Mock(wraps=time, sleep=Mock()))  # No waits.

"""Weights from a bucket, against SeaweedFS on loopback."""

import threading
from contextlib import closing, contextmanager
from http.client import HTTPConnection
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

import pytest

from aviary.buckets import new_client
from aviary.config.schema import EngineConfig
from aviary.errors import SetupError
from aviary.weights.fetch import fetch, fetch_adapters
from tests.support.adapters import make_adapter
from tests.support.checkpoints import make_tiny
from tests.support.s3 import CREDENTIALS, needs_s3, shared_s3
from tests.support.service import Service

pytestmark = needs_s3

SECOND_SHARD = "model-00002-of-00003.safetensors"


@pytest.fixture(scope="module")
def sharded(tmp_path_factory):
    folder = make_tiny(tmp_path_factory.mktemp("sharded"), shard_size="250KB")
    assert (folder / SECOND_SHARD).exists()
    return folder


@pytest.fixture(scope="module")
def s3_port(sharded):
    port, client = shared_s3()
    for bucket in ("private", "public"):
        for file in sharded.iterdir():
            client.put_object(Bucket=bucket, Key=f"wren/{file.name}", Body=file.read_bytes())
    return port


@contextmanager
def relay(s3_port):
    """A way to the server that can cut the second shard short, answer with an error, and be closed."""

    class Handler(BaseHTTPRequestHandler):
        def do_GET(self):
            if status := server.intercept(self.command, self.path):
                return self.send_error(status)
            with closing(HTTPConnection("127.0.0.1", s3_port)) as upstream:
                upstream.request(self.command, self.path, headers=self.headers)
                response = upstream.getresponse()
                body = response.read()
            server.asked.append(f"{self.command} {self.path}")
            self.send_response_only(response.status)
            for name, value in response.getheaders():
                if name.lower() not in ("connection", "transfer-encoding"):
                    self.send_header(name, value)
            self.end_headers()
            is_cut = server.cutting and SECOND_SHARD in self.path
            return self.wfile.write(body[: len(body) // 2] if is_cut else body)

        do_HEAD = do_GET

    class Server(ThreadingHTTPServer):
        request_queue_size = 64  # Files are fetched several at a time.

    with Server(("127.0.0.1", 0), Handler) as server:
        server.cutting, server.asked, server.url = False, [], f"http://127.0.0.1:{server.server_port}"
        server.intercept = lambda *_: None
        threading.Thread(target=server.serve_forever, daemon=True).start()
        try:
            yield server
        finally:
            server.shutdown()


@pytest.fixture(autouse=True)
def environment(monkeypatch, tmp_path):
    for name, value in (
        CREDENTIALS | {"AVIARY_CACHE": str(tmp_path / "cache"), "no_proxy": "127.0.0.1"}
    ).items():
        monkeypatch.setenv(name, value)


def mirrored(url, uri="s3://private/wren/", **options):
    return {"model_id": "wren", "s3_mirror_config": {"bucket_uri": uri, "endpoint_url": url} | options}


def copy(engine_config, **options):
    return fetch(EngineConfig.model_validate(engine_config), weights=True, **options)


def same_files(folder, original):
    return all((folder / file.name).read_bytes() == file.read_bytes() for file in original.iterdir())


def test_a_public_bucket_needs_no_credentials_and_progress_is_reported(s3_port, sharded):
    seen = []
    config = mirrored(f"http://127.0.0.1:{s3_port}", "s3://public/wren", anonymous=True)
    assert same_files(copy(config, progress=lambda *counts: seen.append(counts)), sharded)
    assert seen[-1] == (sum(file.stat().st_size for file in sharded.glob("*.safetensors")),) * 2


def test_a_denied_or_empty_bucket_names_the_uri_and_the_cause(s3_port):
    url = f"http://127.0.0.1:{s3_port}"
    with pytest.raises(SetupError, match="s3://private/wren: S3 answered AccessDenied"):
        copy(mirrored(url, anonymous=True))
    with pytest.raises(SetupError, match="s3://private/lark is empty"):
        copy(mirrored(url, "s3://private/lark"))


def test_a_partial_download_is_never_trusted(s3_port):
    with relay(s3_port) as way:
        way.cutting = True
        with pytest.raises(SetupError, match=f"s3://private/wren/{SECOND_SHARD}: the download failed"):
            copy(mirrored(way.url))
    with pytest.raises(SetupError, match="s3://private/wren: the download failed"):
        copy(mirrored(way.url))


@pytest.mark.slow
def test_two_replicas_share_one_download_and_a_complete_cache_starts_offline(s3_port, sharded, tmp_path):
    with Service(tmp_path) as service:
        with relay(s3_port) as way:
            way.cutting = True
            with pytest.raises(SetupError):
                copy(mirrored(way.url))
            way.cutting, way.asked[:] = False, []
            model = {
                "engine_config": mirrored(way.url),
                "deployment_config": {"autoscaling_config": {"min_replicas": 2}},
            }
            service.start(model)
        assert way.asked.count(f"GET /private/wren/{SECOND_SHARD}") == 1
        answer = service.api("wren").text("owl", seed=1)
        assert "rolled over" in service.apply(model | {"deployment_config": {}}, flags=["--force"])
        assert service.api("wren").text("owl", seed=1) == answer
    assert same_files(copy(mirrored(way.url)), sharded)


def upload(s3_port, prefix, files):
    client = new_client(attempts=1, endpoint_url=f"http://127.0.0.1:{s3_port}")
    for file in files:
        client.put_object(Bucket="private", Key=f"{prefix}/{file.name}", Body=file.read_bytes())


def test_shards_of_two_uploads_are_never_mixed(s3_port, sharded, tmp_path):
    retrained = make_tiny(tmp_path / "retrained", seed=1, shard_size="250KB")
    upload(s3_port, "moving", sharded.iterdir())
    uploads = [retrained]

    def upload_meanwhile(_, path):
        if SECOND_SHARD in path and uploads:
            upload(s3_port, "moving", uploads.pop().iterdir())

    with relay(s3_port) as way:
        way.intercept, config = upload_meanwhile, mirrored(way.url, "s3://private/moving")
        with pytest.raises(SetupError, match="changed during the download"):
            copy(config)
        assert same_files(copy(config), retrained)


def test_a_busy_server_is_asked_again_and_a_broken_one_leaves_the_last_copy(s3_port, sharded, caplog):
    refusals = [503, 503]
    with relay(s3_port) as way:
        way.intercept = lambda _, path: SECOND_SHARD in path and refusals and refusals.pop()
        assert same_files(folder := copy(mirrored(way.url)), sharded)
        assert not refusals
        way.intercept = lambda *_: 503
        assert copy(mirrored(way.url)) == folder
        assert "the last complete copy is used" in caplog.text
        way.intercept = lambda *_: 403
        with pytest.raises(SetupError, match="Check the URI and the AWS credentials"):
            copy(mirrored(way.url))


def test_an_adapter_comes_from_a_bucket(s3_port, tiny, tmp_path):
    adapter = make_adapter(tmp_path / "adapter", tiny)
    upload(s3_port, "robin", adapter.glob("adapter_*"))
    listed = mirrored(f"http://127.0.0.1:{s3_port}", "s3://private/robin")
    [folder] = fetch_adapters(EngineConfig(model_id="base", lora_adapters=[listed]), weights=True)
    assert all((folder / file.name).read_bytes() == file.read_bytes() for file in adapter.glob("adapter_*"))


def test_aws_region_chooses_the_endpoint(monkeypatch):
    monkeypatch.setenv("AWS_REGION", "us-gov-west-1")
    assert new_client(attempts=1).meta.endpoint_url == "https://s3.us-gov-west-1.amazonaws.com"

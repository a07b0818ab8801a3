"""SeaweedFS on loopback, as an S3 server."""

import atexit
import json
import shutil
import subprocess
from contextlib import ExitStack, contextmanager, suppress
from functools import cache
from pathlib import Path
from tempfile import TemporaryDirectory

import boto3
import pytest
from botocore.config import Config

from tests.support.service import eventually, free_port

needs_s3 = pytest.mark.skipif(not shutil.which("weed"), reason="needs SeaweedFS's `weed` on the PATH")

CREDENTIALS = {
    "AWS_ACCESS_KEY_ID": "keeper",
    "AWS_SECRET_ACCESS_KEY": "made-up-secret",
    "AWS_DEFAULT_REGION": "us-east-1",
}
_IDENTITIES = [
    {
        "name": "keeper",
        "credentials": [{"accessKey": "keeper", "secretKey": "made-up-secret"}],
        "actions": ["Admin"],
    },
    {"name": "anonymous", "actions": ["Read:public", "List:public"]},
]


@contextmanager
def running_s3(folder):
    """Yield the port and a client. There are two buckets, `private` and `public`."""
    port = free_port()
    (folder / "s3.json").write_text(json.dumps({"identities": _IDENTITIES}))
    flags = ["-ip=127.0.0.1", "-ip.bind=127.0.0.1", "-master.telemetry=false", "-master.peers=none"]
    flags += [f"-dir={folder}", "-s3", f"-s3.port={port}", f"-s3.config={folder}/s3.json"]
    flags += ["-s3.port.iceberg=0", "-master.volumeSizeLimitMB=16", "-volume.max=100"]
    names = ["master.port", "volume.port", "filer.port"]
    flags += [
        f"-{name}={free_port()}" for name in (*names, *(f"{name}.grpc" for name in names), "s3.port.grpc")
    ]
    client = boto3.client(
        "s3",
        "us-east-1",
        endpoint_url=f"http://127.0.0.1:{port}",
        aws_access_key_id="keeper",
        aws_secret_access_key="made-up-secret",
        config=Config(retries={"max_attempts": 0}),
    )

    def has_started():
        with suppress(Exception):
            return client.list_buckets()

    with (folder / "log").open("w") as log:
        server = subprocess.Popen(["weed", "server", *flags], stdout=log, stderr=log, cwd=folder)
    try:
        eventually(has_started)
        for bucket in ("private", "public"):
            client.create_bucket(Bucket=bucket)
        yield port, client
    finally:
        server.kill()
        server.wait()


@cache
def shared_s3():
    """Return the port and a client of one server for all of this process's tests. A start is slow."""
    if not shutil.which("weed"):
        pytest.skip("needs SeaweedFS's `weed` on the PATH")
    atexit.register((stack := ExitStack()).close)
    return stack.enter_context(running_s3(Path(stack.enter_context(TemporaryDirectory()))))

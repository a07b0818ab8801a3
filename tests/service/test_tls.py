"""HTTPS and gRPC with a certificate that is renewed while the service runs."""

import signal
import ssl
import subprocess
from contextlib import nullcontext

import grpc
import httpx
import pytest

from aviary.api.jetstream import stubs
from aviary.api.tls import Certificate
from aviary.errors import SetupError
from tests.support.certificates import make_certificate
from tests.support.engines import model_file
from tests.support.nodes import Nodes
from tests.support.service import Service, free_port


def trusting(chain):
    context = ssl.create_default_context(cafile=chain)
    lasting = httpx.Limits(keepalive_expiry=None)  # By default, it drops a connection that is idle for 5 s.
    return httpx.Client(verify=context, limits=lasting, trust_env=False, timeout=60)


def is_live(port, chain):
    with grpc.secure_channel(
        f"127.0.0.1:{port}", grpc.ssl_channel_credentials(chain.read_bytes())
    ) as channel:
        path = f"/{stubs.SERVICE}/HealthCheck"
        return channel.unary_unary(path, None, stubs.HealthCheckResponse.FromString)(b"", timeout=60).is_live


@pytest.mark.parametrize("where", ["embedded", pytest.param("cluster", marks=pytest.mark.slow)])
def test_a_renewed_certificate_is_used_and_a_broken_one_is_not(tmp_path, tiny, where):
    old, new = make_certificate(tmp_path, "old"), make_certificate(tmp_path, "new")
    links, grpc_port = (tmp_path / "tls.crt", tmp_path / "tls.key"), free_port()

    def install(*files):
        for link, file in zip(links, files, strict=True):
            link.unlink(missing_ok=True)
            link.symlink_to(file)

    install(*old)
    flags = [f"--tls-cert={links[0]}", f"--tls-key={links[1]}", f"--grpc-port={grpc_port}"]
    with Nodes() if where == "cluster" else nullcontext() as nodes:
        if nodes:
            nodes.add(num_cpus=2)
        with Service(tmp_path, nodes and nodes.env) as service, trusting(old[0]) as early:
            service.start(
                model_file(tiny), flags=[*flags, f"--address={nodes.address}" if nodes else "--embedded"]
            )
            url, body = (
                f"https://127.0.0.1:{service.port}",
                {"model": "tiny", "prompt": "owl", "stream": True},
            )
            assert f"ready at {url}/v1" in service.output
            assert early.post(f"{url}/v1/completions", json=body).text.endswith("[DONE]\n\n")
            assert is_live(grpc_port, old[0])
            with pytest.raises(httpx.TransportError):
                httpx.get(f"{service.url}/health", trust_env=False)

            install(new[0], old[1])  # Half of a renewal.
            assert trusting(old[0]).get(f"{url}/health").is_success
            install(*new)
            assert trusting(new[0]).get(f"{url.replace('127.0.0.1', 'localhost')}/health").is_success
            assert is_live(grpc_port, new[0])
            with pytest.raises(httpx.ConnectError, match="CERTIFICATE_VERIFY_FAILED"):
                trusting(old[0]).get(f"{url}/health")
            assert early.get(f"{url}/health").is_success  # Its connection stays.
            service.process.send_signal(signal.SIGTERM)
            assert service.process.wait(60) == 0 and "Traceback" not in service.output


def test_mistakes_in_the_files_are_named(tmp_path):
    (chain, key), (_, other_key) = make_certificate(tmp_path), make_certificate(tmp_path, "other")
    locked, both = tmp_path / "locked.key", tmp_path / "both.pem"
    subprocess.run(
        ["openssl", "pkey", "-in", key, "-out", locked, "-aes128", "-passout", "pass:owls"], check=True
    )
    both.write_bytes((key.read_bytes() + chain.read_bytes()).replace(b"\n", b"\r\n"))
    Certificate(both, both)
    for files, message in {
        (chain, other_key): "other.key is not the key of",
        (chain, locked): "locked.key needs a password",
        (chain, tmp_path / "absent"): "absent: No such file",
        (chain, chain): "its private key in",
        (key, chain): "needs a certificate in",
    }.items():
        with pytest.raises(SetupError, match=message):
            Certificate(*files)

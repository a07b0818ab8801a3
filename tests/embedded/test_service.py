"""`aviary run --embedded`. tests/http has its routes."""

import json
import os
import signal
from pathlib import Path

import grpc
import openai
import pytest

from aviary.api.jetstream import stubs
from aviary.cluster.capacity import without_ray
from aviary.cluster.version import ModelVersion
from aviary.config.schema import ModelConfig
from aviary.workers.launchers.processes import ProcessLauncher
from tests.support.engines import model_file
from tests.support.faults.sitecustomize import STALLING_PRIORITY
from tests.support.service import Service, eventually, free_port, is_running, with_faults

LONG = {"prompt": "owl", "max_tokens": 150, "temperature": 0, "extra_body": {"ignore_eos": True}}
GRPC_PORT = free_port()


@pytest.fixture(scope="module")
def service(tmp_path_factory, tiny):
    """Importing Ray fails in it, in its workers and in its commands."""
    folder = tmp_path_factory.mktemp("embedded")
    (folder / "ray.py").write_text("raise SystemExit('Ray was imported.')")
    with Service(folder, {"PYTHONPATH": str(folder)}) as service:
        flags = ["--embedded", "--grpc-port", str(GRPC_PORT)]
        yield service.start(model_file(tiny, runtime_env=with_faults()), flags=flags)


def begin_stream(service, model="tiny", *, stalls=False):
    """Return a function that reads the rest, and gives the whole text.

    One that `stalls` cannot end on the worker that began it.
    """
    extras = LONG["extra_body"] | ({"priority": STALLING_PRIORITY} if stalls else {})
    chunks = service.client().completions.create(model=model, stream=True, **LONG | {"extra_body": extras})
    first = next(chunks).choices[0].text
    return lambda: first + "".join(chunk.choices[0].text for chunk in chunks)


def whole(service, model="tiny"):
    return service.client().completions.create(model=model, **LONG).choices[0].text


def test_every_protocol_answers_and_is_logged_and_counted(service):
    http, client = service.api().http, service.client()
    assert client.responses.create(model="tiny", input="Hi", max_output_tokens=16).usage.output_tokens
    assert "generated_text" in http.post("/generate", json={"inputs": "owl"}).json()
    assert "Aviary" in http.get("/explorer", follow_redirects=True).text
    with grpc.insecure_channel(f"127.0.0.1:{GRPC_PORT}", [("grpc.enable_http_proxy", 0)]) as channel:
        decode = channel.unary_stream(f"/{stubs.SERVICE}/Decode", None, stubs.DecodeResponse.FromString)
        request = stubs.DecodeRequest(text_content={"text": "owl"}, max_tokens=3).SerializeToString()
        assert any(each.stream_content.samples[0].token_ids for each in [*decode(request, timeout=60)])
    row = {
        "custom_id": "1",
        "method": "POST",
        "url": "/v1/completions",
        "body": {"model": "tiny", "prompt": "a"},
    }
    file = client.files.create(file=("in.jsonl", json.dumps(row).encode()), purpose="batch")
    batch = client.batches.create(input_file_id=file.id, endpoint="/v1/completions", completion_window="24h")
    eventually(lambda: client.batches.retrieve(batch.id).status == "completed")
    assert 'aviary_requests_finished_total{model_id="tiny"} 4.0' in http.get("/metrics").text
    eventually(lambda: all(f"method={way}" in service.output for way in ("POST", "grpc", "batch")))


def test_a_stream_outlives_its_worker(service):
    wanted, finish = whole(service), begin_stream(service, stalls=True)
    os.kill(service.replicas("tiny")[0]["workers"][0]["pid"], signal.SIGKILL)
    assert finish() == wanted
    assert service.replicas("tiny")[0]["restarts"] == 1
    metrics = service.api().http.get("/metrics").text
    assert all(
        f'aviary_{name}_total{{model_id="tiny"}} 1.0' in metrics for name in ("failovers", "worker_restarts")
    )


def test_models_are_added_rolled_over_and_removed_without_dropping_a_stream(service, tiny, other_tiny):
    first = model_file(tiny, "wren", runtime_env=with_faults(0.05))
    assert "wren: added" in service.apply(first)
    assert "wren: unchanged" in service.apply(first)
    assert "wren: fits" in service.command("check", *service.model_arguments(first))
    broken = model_file(tiny, "wren", generation={"stopping_sequences": [99999]})
    assert "old version is still serving" in service.apply(broken, status=1)
    finish, old = begin_stream(service, "wren"), whole(service)
    sharded = model_file(other_tiny, "wren", scaling={"num_workers": 2})
    assert "wren: rolled over" in service.apply(sharded)
    assert finish() == old != whole(service, "wren")
    [replica] = service.replicas("wren")
    assert "wren: removed" in service.command("remove", "wren")
    assert [is_running(worker["pid"]) for worker in replica["workers"]] == [False, False]
    assert len(service.processes()) == 3  # The service, the process that forks workers, and a worker.
    assert "There is no model 'wren'" in service.command("remove", "wren", status=1)


@pytest.mark.parametrize(
    ("settings", "flags", "named"),
    [
        ({}, ["--address", "auto"], "--address"),
        ({}, ["--routers", "2"], "--routers"),
        ({"deployment": {"autoscaling_config": {"max_replicas": 2}}}, [], "autoscaling_config.max_replicas"),
        ({"deployment": {"autoscaling_config": {"min_replicas": 0}}}, [], "autoscaling_config.min_replicas"),
        ({"deployment": {"ray_actor_options": {"num_cpus": 1}}}, [], "ray_actor_options.num_cpus"),
        ({"runtime_env": {"pip": ["wren"]}}, [], "runtime_env.pip"),
        ({"scaling": {"resources_per_worker": {"perch": 1}}}, [], "resources_per_worker"),
    ],
)
def test_what_needs_a_cluster_is_refused_by_name(service, tiny, settings, flags, named):
    arguments = service.model_arguments(model_file(tiny, **settings))
    printed = service.command("run", "--embedded", *arguments, *flags, status=1)
    assert named in printed and "needs a Ray cluster" in printed


@pytest.mark.parametrize("ending", ["shutdown", "SIGTERM", "SIGINT", "SIGKILL"])
def test_it_ends_cleanly(tmp_path, tiny, ending):
    with Service(tmp_path) as service:
        service.start(model_file(tiny, runtime_env=with_faults(0.02)), flags=["--embedded"])
        finish, processes = begin_stream(service, stalls=ending == "SIGINT"), service.processes()
        if ending == "shutdown":
            assert "Aviary has stopped" in service.command("shutdown")
        else:
            service.process.send_signal(getattr(signal, ending))
        if ending in ("shutdown", "SIGTERM"):
            assert finish()
        elif ending == "SIGINT":
            with pytest.raises(openai.APIError, match="shutting down"):
                finish()
        assert service.process.wait(30) == (-9 if ending == "SIGKILL" else 0)
        eventually(lambda: not any(is_running(process.pid) for process in processes))
        assert "Traceback" not in service.output


def test_no_blocking_returns_and_leaves_it_serving(tmp_path, tiny):
    service = Service(tmp_path)
    service.command(
        "run", "--embedded", "--no-blocking", *service.model_arguments(tiny), "--port", str(service.port)
    )
    try:
        assert service.api().get("/health") == {"status": "ok"}
    finally:
        assert "Aviary has stopped" in service.command("shutdown")


def test_a_model_that_cannot_start_ends_the_command_with_the_cause(service, tiny):
    arguments = service.model_arguments(model_file(tiny, generation={"stopping_sequences": [99999]}))
    printed = service.command("run", "--embedded", *arguments, "--port", str(free_port()), status=1)
    assert "stopping_sequences has the token id 99999" in printed


def test_workers_are_dealt_over_the_gpus_that_are_visible(tmp_path, tiny, monkeypatch):
    (smi := tmp_path / "nvidia-smi").write_text("#!/bin/sh\necho GPU-a; echo GPU-b; echo GPU-c")
    smi.chmod(0o755)
    monkeypatch.setenv("PATH", f"{tmp_path}:{os.environ['PATH']}")
    monkeypatch.delenv("CUDA_VISIBLE_DEVICES", raising=False)
    assert without_ray().nodes[0]["GPU"] == 3
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "2,0")
    config = ModelConfig.model_validate(model_file(tiny, scaling={"num_gpus_per_worker": 0.5}))
    launchers = [ProcessLauncher(ModelVersion(config=config, footprint=None)) for _ in range(3)]
    dealt = []
    for launcher in launchers:
        launcher.prepare()
        dealt.append(launcher._claim_gpu())
    for launcher in launchers:
        launcher.stop()
    assert dealt == ["2", "0", "2"]


def test_a_start_clears_what_a_killed_run_left(tmp_path, tiny):
    with Service(tmp_path) as service:
        service.start(model_file(tiny), flags=["--embedded"])
        [record] = (tmp_path / "cache/services-v1").iterdir()
        folder = Path(json.loads(record.read_text())["token_path"]).parent
        service.process.kill()
        service.process.wait()
        assert record.exists() and folder.exists()
        service.start(model_file(tiny), flags=["--embedded"])
        assert not record.exists() and not folder.exists()

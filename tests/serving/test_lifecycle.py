import json
import os
import re
import shutil
import signal
import socket
import subprocess
import sys
import time
from collections import Counter
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from pathlib import Path

import openai
import psutil
import pytest

from aviary.cluster.connection import check_port
from tests.support.checkpoints import SMOL
from tests.support.engines import model_file
from tests.support.service import Service, eventually, is_running, stopped, with_faults
from tests.support.streams import LONG, SLOW_STEP_S, hurry_once_draining, stream


@pytest.fixture
def service(tmp_path):
    with Service(tmp_path) as service:
        yield service


@pytest.mark.slow
@pytest.mark.skipif(not shutil.which("strace"), reason="needs strace")
def test_a_local_run_uses_loopback_only_and_ctrl_c_leaves_no_process(tmp_path, smol):
    trace = tmp_path / "trace"
    strace = [
        "strace",
        "-D",
        "-f",
        "--seccomp-bpf",
        "-qq",
        "-e",
        "trace=connect,bind,sendto,sendmmsg",
        "-s",
        "0",
        "-o",
        str(trace),
    ]
    with Service(tmp_path, {"HF_HUB_OFFLINE": "0"}) as service:
        service.start(
            {"engine_config": {"model_id": SMOL}, "scaling_config": {"num_workers": 2}}, wrapper=strace
        )
        processes = service.processes()
        listeners = set()
        for process in processes:
            with suppress(psutil.NoSuchProcess):  # The trace has its calls.
                listeners |= {each.laddr.ip for each in process.net_connections() if each.status == "LISTEN"}
        assert listeners
        assert listeners <= {"127.0.0.1", "::ffff:127.0.0.1", "::1"}
        with pytest.raises(openai.APIError, match="shutting down"):
            stream(
                service.client(),
                SMOL,
                max_tokens=4000,
                disturb=lambda: os.killpg(service.process.pid, signal.SIGINT),
            )
        assert service.process.wait(30) == 0
    assert [process for process in processes if is_running(process.pid)] == []
    assert "Traceback" not in service.output
    calls = re.findall(
        r'(\w+)\(.*?sin6?_port=htons\((\d+)\).*?(?:inet_addr\(|AF_INET6, )"([^"]+)"', trace.read_text()
    )
    assert len(calls) > 20
    assert {call for call in calls if call[2] not in ("127.0.0.1", "::ffff:127.0.0.1", "::1")} == set()


@pytest.mark.slow
def test_sigterm_lets_streams_finish_and_leaves_the_profile_but_no_process(service, tiny):
    traces = service.folder / "traces"
    a_token_a_step = model_file(tiny, runtime_env=with_faults(), scheduler={"prompt_lookup": False})
    service.start(a_token_a_step, flags=["--profile", str(traces)])
    processes, client = service.processes(), service.client()
    assert stream(client).same_answer(stream(client, disturb=service.process.terminate))
    assert service.process.wait(30) == 0
    assert [process for process in processes if is_running(process.pid)] == []
    assert "not running" in service.command("status", status=1)
    check_port("127.0.0.1", service.port)  # It can start again at once.
    [trace] = traces.iterdir()
    phases = Counter(event["name"] for event in json.loads(trace.read_text()))
    assert [phases[name] for name in ("schedule", "forward", "sample")] == [400] * 3


@pytest.mark.slow
def test_kill_9_leaves_nothing(service, tiny):
    processes, [record] = (
        service.start(model_file(tiny)).processes(),
        (service.folder / "cache").glob("serv*/*"),
    )
    folder = Path(json.loads(record.read_text())["token_path"]).parent
    service.process.kill()
    eventually(lambda: not any(is_running(process.pid) for process in processes))
    assert not record.exists() and not folder.exists()


def frozen(service, actor):
    [pid] = [int(pid) for pid, kind in service.status()["actors"].items() if kind.startswith(actor)]
    service.close_probe()
    return stopped(pid)


@pytest.mark.slow
def test_sigterm_lets_streams_finish_though_it_interrupts_a_call_to_ray(service, tiny):
    hurry = service.folder / "hurry"
    service.start(model_file(tiny, runtime_env=with_faults(SLOW_STEP_S, hurry)), flags=["--drain-s", "200"])

    def terminate():
        with frozen(service, "Coordinator"):
            time.sleep(2)  # Each second the command asks for the status, and now it waits for the answer.
            service.process.terminate()
            eventually(lambda: "Stopping." in service.output)
        eventually(lambda: service.api().http.get("/health").status_code == 503)
        hurry.touch()

    assert stream(service.client(), max_tokens=LONG, disturb=terminate).usage[1] == LONG
    assert service.process.wait(30) == 0


@pytest.mark.slow
def test_ctrl_c_waits_for_a_busy_router_to_pass_on_the_error(service, tiny):
    service.start(model_file(tiny, runtime_env=with_faults(SLOW_STEP_S)))

    def interrupt():
        with frozen(service, "ServeReplica:aviary-router"):
            service.process.send_signal(signal.SIGINT)
            eventually(lambda: "Stopping." in service.output)
            time.sleep(2)

    with pytest.raises(openai.APIError, match="shutting down"):
        stream(service.client(), max_tokens=LONG, disturb=interrupt)
    assert service.process.wait(30) == 0


@pytest.mark.slow
def test_no_blocking_returns_and_shutdown_drains(service, tiny):
    hurry = service.folder / "hurry"
    arguments = service.model_arguments(model_file(tiny, runtime_env=with_faults(SLOW_STEP_S, hurry)))
    printed = service.command("run", *arguments, "--port", str(service.port), "--no-blocking")
    owner = psutil.Process(int(re.search(r"runs as process (\d+)", printed)[1]))
    processes = [owner, *owner.children(recursive=True)]
    try:
        with ThreadPoolExecutor() as pool:
            api, stopping = service.api("tiny"), []

            def is_refusing():
                return "shutting down" in api.send("/v1/completions", prompt="owl", max_tokens=1).text

            def shut_down():
                stopping.append(pool.submit(service.command, "shutdown"))
                hurry_once_draining(stopping[0], is_refusing, hurry)

            answer = stream(service.client(), max_tokens=LONG, disturb=shut_down)
        assert answer.usage[1] == LONG
        assert "stopped" in stopping[0].result()
        eventually(lambda: not any(is_running(process.pid) for process in processes))
        logs = service.folder / f"data/aviary/logs/port-{service.port}"
        assert "status=200" in (logs / "service.log").read_text() and list(logs.glob("ray/serve/*"))
    finally:
        if is_running(owner.pid):
            owner.terminate()


def test_a_port_in_use_is_one_message(service, tiny):
    with socket.create_server(("127.0.0.1", service.port)):
        printed = service.command("run", "--model", str(tiny), "--port", str(service.port), status=1)
    assert (
        printed == f"Error: Cannot listen on 127.0.0.1:{service.port}: Address already in use. "
        "Choose another --port or --host.\n"
    )


def test_too_little_memory_is_one_message(service, tiny):
    arguments = service.model_arguments(model_file(tiny, policy={"max_batch_total_tokens": 2_000_000_000}))
    [line] = service.command("run", *arguments, "--port", str(service.port), status=1).splitlines()
    assert re.match(
        r"Error: tiny needs [\d.]+ GB of memory, but the cluster has [\d.]+ GB of memory\. Change", line
    )


def test_listening_beyond_loopback_without_a_key_is_refused(service, tmp_path):
    arguments = [
        "run",
        *service.model_arguments(model_file(tmp_path / "absent")),
        "--host",
        "0.0.0.0",
        "--port",
        str(service.port),
    ]
    assert "Anyone who can reach" in service.command(*arguments, status=1)
    service.env["AVIARY_API_KEY"] = "sk-made-up"
    assert "Anyone" not in service.command(*arguments, status=1)


def test_check_needs_no_cluster(service, tiny):
    report = service.report("check", "--model", str(tiny))
    assert (report["ok"], report["models"][tiny.name]["context"]) == (True, 2048)
    assert service.command("check", "--model", "acme/dodo", "--config-only") == "acme/dodo: valid\n"
    assert "No Ray cluster answers" in service.command(
        "status", "--address", f"127.0.0.1:{service.port}", status=1
    )


def test_help_imports_neither_torch_nor_ray():
    printed = subprocess.run(
        [sys.executable, "-X", "importtime", "-m", "aviary.cli", "--help"], capture_output=True, text=True
    )
    assert "shutdown" in printed.stdout
    assert not re.search(r"\| +(torch|ray)$", printed.stderr, re.MULTILINE)

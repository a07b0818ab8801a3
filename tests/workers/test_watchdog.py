"""Slow workers are left alone, and hung ones are replaced."""

import asyncio
import os
import signal
import subprocess
import sys
from contextlib import ExitStack
from pathlib import Path
from types import SimpleNamespace

import psutil
import pytest

from aviary.cluster.cpu_use import CpuUse, measure_cpu_use
from aviary.engine.interface import Load
from aviary.workers import group
from aviary.workers.messages import HEARTBEAT_S, Heartbeat
from aviary.workers.watchdog import StallTimer
from tests.support.engines import model_file
from tests.support.fake_workers import FakeWorkers, on_a_loop
from tests.support.service import Service, eventually

ASLEEP, STARVED = CpuUse(), CpuUse(is_active=True, used=0.01)
BUSY, COMPILING = CpuUse(is_active=True, used=1), CpuUse(is_active=True, used=1, allocates=True)
GPU = {"num_gpus_per_worker": 1}
BEATS = {
    "silent": lambda _: None,
    "stuck": lambda _: Heartbeat("", 0, Load(running=1), True),
    "advancing": lambda tick: Heartbeat("", tick, Load(running=1), True),
    "paused": lambda _: Heartbeat("", 0, Load(running=1), False),
    "loading": lambda _: Heartbeat("loading", 0, Load(), False),
    "loading layers": lambda tick: Heartbeat(f"loading: layer {tick}", 0, Load(), False),
    "downloading": lambda _: Heartbeat("downloading", 0, Load(), False, has_files=False),
}


@pytest.mark.parametrize(
    ("beats", "cpu_use", "scaling", "lost_after_s", "reason"),
    [
        ("silent", ASLEEP, {}, 2, "stopped answering"),
        ("silent", STARVED, {}, None, ""),
        ("stuck", ASLEEP, {}, 2, "no progress"),
        ("stuck", STARVED, {}, None, ""),
        ("stuck", BUSY, {}, 120, "no progress"),
        ("stuck", BUSY, GPU, 2, "no progress"),
        ("stuck", COMPILING, GPU, 120, "no progress"),
        ("advancing", ASLEEP, {}, None, ""),
        ("paused", ASLEEP, {}, None, ""),
        ("loading", ASLEEP, {}, 24, 'hung for 24 s at "loading"'),
        ("loading", BUSY, {}, None, ""),
        ("loading", BUSY, GPU, 120, 'hung for 120 s at "loading"'),
        ("loading layers", ASLEEP, {}, None, ""),
        ("downloading", ASLEEP, {}, None, ""),
    ],
)
@on_a_loop
async def test_when_workers_are_given_up(tiny, monkeypatch, beats, cpu_use, scaling, lost_after_s, reason):
    ticks = asyncio.Queue()
    monkeypatch.setattr(group, "asyncio", SimpleNamespace(**vars(asyncio) | {"sleep": lambda _: ticks.get()}))
    workers = FakeWorkers(tiny, scaling, health_check_timeout_s=2)
    workers.cpu_use, workers.loads = cpu_use, "loading" not in beats
    worker, tick = await workers.next(), 0
    while not worker.is_closed and (tick := tick + 1) * HEARTBEAT_S < 150:
        if beat := BEATS[beats](tick):
            worker.say(beat)
        ticks.put_nowait(None)
        for _ in range(10):
            await asyncio.sleep(0)
    assert worker.is_closed == bool(reason)
    if reason:
        assert lost_after_s < tick * HEARTBEAT_S <= lost_after_s + 2
        assert reason in workers.client.detail


@on_a_loop
async def test_a_node_that_does_not_answer_a_measurement_counts_as_hung():
    timer = StallTimer(asyncio.Event().wait)
    assert [timer.tick(1, 8) for _ in range(11)] == [False] * 10 + [True]


def test_a_process_that_waits_for_a_core_is_active_unless_it_is_stopped():
    with ExitStack() as running:
        core = {min(os.sched_getaffinity(0))}
        _, starved = loops = [subprocess.Popen(["sh", "-c", "while :; do :; done"]) for _ in range(2)]
        for loop in loops:
            running.enter_context(loop)
            running.callback(loop.kill)
            os.sched_setaffinity(loop.pid, core)
        os.sched_setscheduler(starved.pid, os.SCHED_IDLE, os.sched_param(0))
        cpu_use = asyncio.run(measure_cpu_use(starved.pid))
        assert cpu_use.is_active and cpu_use.used < 0.2
        starved.send_signal(signal.SIGSTOP)
        os.waitpid(starved.pid, os.WUNTRACED)
        assert asyncio.run(measure_cpu_use(starved.pid)) == CpuUse()


def test_a_child_that_works_counts_for_its_waiting_parent_only_if_asked():
    code = "import os\nif os.fork(): os.wait()\nprint(flush=True)\nwhile True: bytearray(1 << 26)"
    with subprocess.Popen(
        [sys.executable, "-c", code], stdout=subprocess.PIPE, start_new_session=True
    ) as parent:
        parent.stdout.readline()
        eventually(lambda: psutil.Process(parent.pid).status() == psutil.STATUS_SLEEPING, period_s=0.01)
        alone = asyncio.run(measure_cpu_use(parent.pid))
        together = asyncio.run(measure_cpu_use(parent.pid, with_descendants=True))
        os.killpg(parent.pid, signal.SIGKILL)
    assert (alone.is_active, together.is_active) == (False, True)


@pytest.fixture(scope="module")
def service(tmp_path_factory, tiny):
    folder = tmp_path_factory.mktemp("stalls")
    variables = {"PYTHONPATH": str(Path(__file__).with_name("stalls")), "STALL_FILE": str(folder / "stall")}
    model = model_file(
        tiny,
        runtime_env={"env_vars": variables},
        scaling={"num_workers": 2},
        deployment={"health_check_timeout_s": 2},
    )
    with Service(folder) as service:
        yield service.start(model, flags=["--embedded"])


@pytest.mark.parametrize(
    ("stall", "restarts"),
    [
        ("rank 0: computes", 0),
        ("rank 1: computes silently", 0),
        ("rank 1: deadlocks", 1),
        ("rank 0: deadlocks silently", 1),
    ],
)
def test_only_a_hung_rank_is_replaced_and_the_answer_is_whole(service, stall, restarts):
    [before] = service.replicas("tiny")
    (service.folder / "stall").write_text(stall)
    answer = service.api("tiny").complete("owl", max_tokens=4, ignore_eos=True)
    assert answer["usage"]["completion_tokens"] == 4 and not (service.folder / "stall").exists()
    assert service.replicas("tiny")[0]["restarts"] == before["restarts"] + restarts

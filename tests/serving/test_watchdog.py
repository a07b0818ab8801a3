import asyncio
import subprocess

import psutil
import pytest

from aviary.cluster import cpu_use, ray_private
from aviary.cluster.cpu_use import this_process
from aviary.deployers.ray.coordinator import registry
from aviary.deployers.ray.coordinator.registry import Registry
from aviary.deployers.ray.table import RouterReport
from aviary.service.core import Service
from tests.support.fake_workers import FakeWorker
from tests.support.service import eventually


def test_an_exception_in_the_watch_is_logged_and_the_watch_goes_on(monkeypatch, caplog):
    turns = []

    def fail(_):
        raise RuntimeError("Ray did not answer")

    async def watch():
        watching = asyncio.create_task(Registry(Service()).watch())
        while len(turns) < 3 and not watching.done():
            await asyncio.sleep(0)
        watching.cancel()

    monkeypatch.setattr(registry, "REPORT_PERIOD_S", 0)
    monkeypatch.setattr(Registry, "_share_room", fail)
    monkeypatch.setattr(Registry, "_leave_draining_nodes", lambda _: turns.append(1))
    asyncio.run(watch())
    assert len(turns) == 3
    assert "Ray did not answer" in caplog.text


@pytest.mark.parametrize(("command", "is_killed"), [("while :; do :; done", False), ("exec sleep 600", True)])
def test_a_silent_router_is_killed_only_if_it_is_not_working(monkeypatch, command, is_killed):
    killed, process = [], subprocess.Popen(["sh", "-c", command])

    async def watch():
        coordinator, line = Registry(Service()), FakeWorker()
        attending = asyncio.create_task(coordinator.attend(line))
        line.say(this_process()._replace(pid=process.pid))
        line.say(RouterReport(0, {}, {}, [], "router"))
        for _ in range(30):
            await asyncio.sleep(0.01)
            coordinator._end_frozen_peers()
            await asyncio.gather(*asyncio.all_tasks() - {attending, asyncio.current_task()})

    monkeypatch.setattr(cpu_use, "_SAMPLE_GAP_S", 0)
    monkeypatch.setattr(registry, "own_process", this_process)
    monkeypatch.setattr(ray_private, "kill_replica", killed.append)
    with process:
        try:
            if is_killed:  # Until it is asleep, it counts as working.
                eventually(lambda: psutil.Process(process.pid).status() == psutil.STATUS_SLEEPING)
            asyncio.run(watch())
        finally:
            process.kill()
    assert killed == ["router"] * is_killed

import asyncio

from aviary.deployers.ray.coordinator import registry
from aviary.deployers.ray.coordinator.registry import Registry


def test_an_exception_in_the_watch_is_logged_and_the_watch_goes_on(monkeypatch, caplog):
    turns = []

    def fail(_):
        raise RuntimeError("Ray did not answer")

    async def watch():
        watching = asyncio.create_task(Registry().watch())
        while len(turns) < 3 and not watching.done():
            await asyncio.sleep(0)
        watching.cancel()

    monkeypatch.setattr(registry, "REPORT_PERIOD_S", 0)
    monkeypatch.setattr(Registry, "_share_room", fail)
    monkeypatch.setattr(Registry, "_leave_draining_nodes", lambda _: turns.append(1))
    asyncio.run(watch())
    assert len(turns) == 3
    assert "Ray did not answer" in caplog.text

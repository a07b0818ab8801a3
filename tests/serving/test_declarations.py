"""The order of events between a Serve app's routers and the coordinator."""

import asyncio

import pytest

from aviary.cluster.capacity import Capacity, NoRoom
from aviary.cluster.placement import Demand
from aviary.config.schema import ModelConfig
from aviary.config.service import ServiceConfig
from aviary.deployers.ray.coordinator.declarations import Declarations
from aviary.deployers.ray.coordinator.registry import Registry
from aviary.deployers.ray.table import Owner
from aviary.errors import SetupError
from aviary.service.core import Service
from tests.support.fake_deployer import FakeDeployer, fake_version

APP = Owner("app", "router")
OWL, WREN, BROKEN_OWL, BROKEN_WREN = (
    fake_version(ModelConfig(engine_config={"model_id": model, "hf_model_id": weights}))
    for weights in ("good", "broken")
    for model in ("owl", "wren")
)


class Cluster(FakeDeployer):
    """Counts the starts. While `drained` is clear, a removal does not end."""

    def __init__(self, state):
        super().__init__(Service())
        self.starts, self.drained, self._state = 0, asyncio.Event(), str(state)
        self.registry = Registry(self._service)
        self.declarations = Declarations(self._service, self.registry)
        self.drained.set()

    async def start(self, version, replicas):
        self.starts += 1
        return await super().start(version, replicas)

    async def drain(self, deployment, timeout_s):
        await self.drained.wait()

    async def deploy(self, build, *versions):
        self.declarations.enter(APP, build)
        await self._service.open(ServiceConfig(state=self._state), None)
        await self.declarations.declare(APP, build, versions)


@pytest.fixture
def cluster(tmp_path):
    return Cluster(tmp_path)


def test_a_failed_edit_is_carried_out_once(cluster):
    async def scenario():
        await cluster.deploy("first", OWL)
        for _ in range(3):
            with pytest.raises(SetupError, match="broken"):
                await cluster.deploy("second", BROKEN_OWL)

    asyncio.run(scenario())
    assert cluster.starts == 2


def test_a_first_start_is_tried_again_though_some_of_its_models_are_up(cluster):
    async def scenario():
        for _ in range(3):
            with pytest.raises(SetupError, match="broken"):
                await cluster.deploy("first", OWL, BROKEN_WREN)
            assert cluster.declarations.defer_start(APP, "It cannot load.")
        assert cluster.registry.delays == {APP: "It cannot load."}
        await cluster.deploy("first", OWL, WREN)

    asyncio.run(scenario())
    assert (cluster.starts, cluster.registry.delays) == (5, {})
    assert not cluster.declarations.defer_start(APP, "An edit failed.")


def test_an_app_that_returns_while_its_models_drain_is_kept(cluster):
    async def scenario():
        await cluster.deploy("first", OWL)
        cluster.drained.clear()
        leaving = asyncio.create_task(cluster.declarations.withdraw(APP))
        await asyncio.sleep(0)
        cluster.declarations.enter(APP, "second")
        cluster.drained.set()
        await leaving
        assert APP in cluster.registry.declared
        await cluster.deploy("second", OWL)

    asyncio.run(scenario())
    assert list(cluster.table.entries) == ["owl"]


def test_a_cluster_that_can_grow_is_waited_for():
    demands = [Demand(OWL.config, None, 1)]
    assert Capacity([], [], can_grow=True).check(demands).startswith("waiting for the autoscaler")
    with pytest.raises(NoRoom):
        Capacity([], []).check(demands)

"""The order of events between a Serve app's routers and the coordinator."""

import asyncio

import pytest

from aviary.cluster.capacity import Capacity, NoRoom
from aviary.cluster.placement import Demand
from aviary.cluster.version import ModelVersion
from aviary.config.schema import ModelConfig
from aviary.deployers.ray.coordinator.declarations import Declarations
from aviary.deployers.ray.coordinator.registry import ModelEntry, Registry
from aviary.deployers.ray.table import Owner
from aviary.errors import SetupError

APP = Owner("app", "router")
OWL = ModelVersion(config=ModelConfig(engine_config={"model_id": "owl"}), footprint=None)


class Rollouts:
    """The first version starts and later ones fail. A removal lasts until `drained` is set."""

    def __init__(self):
        self.registry, self.applied, self.drained = Registry(), 0, asyncio.Event()
        self.declarations = Declarations(self.registry, self, lambda: None)

    def refuse_if_closing(self):
        pass

    async def apply(self, release, force):
        self.applied += 1
        if self.registry.models:
            raise SetupError("It cannot load.")
        self.registry.models["owl"] = ModelEntry(release, "owl-app", 0)
        return "added"

    async def remove(self, model):
        del self.registry.models[model]
        await self.drained.wait()

    async def deploy(self, build):
        self.declarations.enter(APP, build, has_keys=False)
        await self.declarations.declare(APP, build, [OWL], has_keys=False)


def test_a_failed_edit_is_carried_out_once():
    async def scenario():
        await rollouts.deploy("first")
        for _ in range(3):
            with pytest.raises(SetupError, match="cannot load"):
                await rollouts.deploy("second")

    rollouts = Rollouts()
    asyncio.run(scenario())
    assert rollouts.applied == 2


def test_a_first_start_is_tried_again_though_some_of_its_models_are_up():
    async def scenario():
        rollouts.registry.models["owl"] = ModelEntry(OWL, "owl-app", 0)
        for _ in range(3):
            with pytest.raises(SetupError, match="cannot load"):
                await rollouts.deploy("first")
            assert rollouts.declarations.defer_start(APP, "It cannot load.")
        assert rollouts.declarations.delays == {APP: "It cannot load."}
        rollouts.registry.models.clear()
        await rollouts.deploy("first")

    rollouts = Rollouts()
    asyncio.run(scenario())
    assert (rollouts.applied, rollouts.declarations.delays) == (4, {})
    assert not rollouts.declarations.defer_start(APP, "An edit failed.")


def test_an_app_that_returns_while_its_models_drain_is_kept():
    async def scenario():
        await rollouts.deploy("first")
        leaving = asyncio.create_task(rollouts.declarations.withdraw(APP))
        await asyncio.sleep(0)
        rollouts.declarations.enter(APP, "second", has_keys=False)
        rollouts.drained.set()
        await leaving
        assert APP in rollouts.registry.declared
        await rollouts.deploy("second")

    rollouts = Rollouts()
    asyncio.run(scenario())
    assert list(rollouts.registry.models) == ["owl"]


def test_a_cluster_that_can_grow_is_waited_for():
    demands = [Demand(OWL.config, None, 1)]
    assert Capacity([], [], can_grow=True).check(demands).startswith("waiting for the autoscaler")
    with pytest.raises(NoRoom):
        Capacity([], []).check(demands)

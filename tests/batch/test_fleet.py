"""A fleet's own resources, with a stand-in for its one instance."""

import asyncio
from types import SimpleNamespace

import pytest

from aviary.batch.fleet import Fleet
from aviary.cluster.version import ModelVersion
from aviary.config.schema import ModelConfig
from aviary.workers.channel import connect

VERSION = ModelVersion(config=ModelConfig(engine_config={"model_id": "tiny"}), footprint=None)


def test_a_closed_fleet_no_longer_listens(monkeypatch):
    monkeypatch.setattr("ray.util.get_node_ip_address", lambda: "127.0.0.1")

    async def check():
        told = asyncio.Future()

        async def attend(address, shape):
            told.set_result(address)
            await asyncio.Future()

        fleet = Fleet(VERSION, [SimpleNamespace(attend=SimpleNamespace(remote=attend))], None, print)
        fleet.close()  # A job may be interrupted before its fleet opens.
        await fleet.open()
        (await connect(await told)).close()
        fleet.close()
        with pytest.raises(ConnectionRefusedError):
            await connect(await told)

    asyncio.run(check())

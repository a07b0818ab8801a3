import asyncio

from aviary.cluster.version import ModelVersion
from aviary.config.schema import ModelConfig
from aviary.deployers.ray.coordinator.registry import Registry
from aviary.deployers.ray.table import RouterReport, RoutingTable
from aviary.engine.interface import Load
from aviary.service.core import Service
from aviary.service.models.table import ModelEntry
from aviary.workers import wire
from aviary.workers.channel import Address
from aviary.workers.reports import ReplicaReport


class Line:
    def __init__(self):
        self.sent, self.reports = [], asyncio.Queue()

    def send(self, message):
        self.sent.append(wire.decode(wire.encode(message)))

    async def __aiter__(self):
        while report := await self.reports.get():
            yield report

    async def say(self, report):
        self.reports.put_nowait(report)
        await asyncio.sleep(0)


def test_routers_are_sent_only_what_changed_and_end_with_the_same_table():
    async def scenario():
        registry, router, replica, table = Registry(Service()), Line(), Line(), RoutingTable()
        for name in ("owl", "wren", "lark"):
            config = ModelConfig(engine_config={"model_id": name})
            registry.models.deployments[name] = ModelVersion(config=config, footprint=None)
            registry.models.entries[name] = ModelEntry(registry.models.deployments[name], name, 0)
        registry.publish()
        tasks = [asyncio.create_task(registry.attend(line)) for line in (router, replica)]
        await router.say(RouterReport(0, {}, {}, [], "router"))
        report = ReplicaReport("r", "owl", "", 1, "", "ready", "", (), Load(), 0, 0, Address("", 1, b""))
        for each in (
            report,
            report._replace(load=Load(5), requests=5),
            report._replace(is_draining=True),
            None,
        ):
            await replica.say(each)
        del registry.models.entries["lark"]
        registry.publish()
        assert [(list(each.routes), list(each.apps)) for each in router.sent[1:]] == [
            (["owl"], ["owl"]),
            ([], ["owl"]),
            (["owl"], ["owl"]),
            (["lark"], []),
        ]
        assert [each.apps["owl"].ready for each in router.sent[1:3]] == [{"r"}, set()]
        for change in router.sent:
            table.apply(change)
        assert table == registry.table and not tasks[0].done()

    asyncio.run(scenario())

"""Print the share of a core that the coordinator takes, with 500 models and 100 simulated replicas.

Each replica reports a new load every second, over a real socket, and the senders' time is counted too.
"""

import asyncio
import os
import sys
import time

from aviary.cluster.version import ModelVersion
from aviary.config.schema import ModelConfig
from aviary.deployers.ray.coordinator.registry import Registry
from aviary.engine.interface import Load
from aviary.engine.limits import Limits
from aviary.service.core import Service
from aviary.service.models.table import ModelEntry
from aviary.workers.channel import connect, listen
from aviary.workers.messages import WorkerInfo
from aviary.workers.reports import ReplicaReport

MODELS, REPLICAS, SECONDS = 500, 100, 10
LIMITS = Limits(context=4096, max_input=4095, kv_tokens=65536, prefill_tokens=256, max_sequences=64)


async def report_forever(address, number):
    channel, worker = await connect(address), WorkerInfo(1, "node", "avx2", 1, "weights", LIMITS)
    await asyncio.sleep(number / REPLICAS)
    for load in range(10**9):
        place = f"replica{number}", f"app{number}", "actor", 1, "node"
        channel.send(ReplicaReport(*place, "ready", "", (worker,), Load(load), load, 0))
        await asyncio.sleep(1)


async def main():
    registry = Registry(Service())
    for number in range(MODELS):
        config = ModelConfig(engine_config={"model_id": f"model{number}"})
        version = registry.models.deployments[f"app{number}"] = ModelVersion(config=config, footprint=None)
        registry.models.entries[config.model_id] = ModelEntry(version, f"app{number}", 0)
    _, address = await listen("127.0.0.1", registry.attend)
    work = [registry.watch(), *(report_forever(address, number) for number in range(REPLICAS))]
    tasks = list(map(asyncio.create_task, work))
    await asyncio.sleep(3)
    began, used = time.monotonic(), time.process_time()
    await asyncio.sleep(SECONDS)
    assert not any(task.done() for task in tasks) and registry.table.routes["model0"].card.state == "ready"
    print((time.process_time() - used) / (time.monotonic() - began))


if __name__ == "__main__":
    asyncio.new_event_loop().run_until_complete(main())
    sys.stdout.flush()
    os._exit(0)  # The simulated lines never close.

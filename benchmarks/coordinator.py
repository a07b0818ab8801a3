"""Print the share of a core that the coordinator takes, with 500 models and 100 simulated replicas.

Each replica reports a new load every second, over a real socket, and the senders' time is counted too.
It also runs on release 7607552, for front_door.py.
"""

import asyncio
import os
import sys
import time

from aviary.config.schema import ModelConfig
from aviary.engine.interface import Load
from aviary.engine.limits import Limits

try:
    from aviary.cluster.version import ModelVersion
    from aviary.deployers.ray.coordinator.registry import ModelEntry, Registry
    from aviary.workers.channel import connect, listen
    from aviary.workers.messages import WorkerInfo
    from aviary.workers.reports import ReplicaReport
except ImportError:
    from aviary.deployers.ray.channel import connect, listen
    from aviary.deployers.ray.messages import Loaded as WorkerInfo
    from aviary.deployers.ray.registry import Entry as ModelEntry
    from aviary.deployers.ray.registry import Registry

    from aviary.deployers.ray.table import Release as ModelVersion
    from aviary.deployers.ray.table import ReplicaReport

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
    registry = Registry()
    for number in range(MODELS):
        config = ModelConfig(engine_config={"model_id": f"model{number}"})
        version = registry.apps[f"app{number}"] = ModelVersion(config=config, footprint=None)
        registry.models[config.model_id] = ModelEntry(version, f"app{number}", 0)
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

import pytest

from aviary.cluster.placement import Demand, find_shortfall
from aviary.cluster.version import ModelVersion
from aviary.config.schema import ModelConfig
from aviary.engine.interface import Load
from aviary.service.models.eviction import choose_replica_to_evict
from aviary.workers.messages import WorkerInfo
from aviary.workers.reports import ReplicaReport
from tests.support.engines import model_file

NODES = [{"CPU": 4, "GPU": 1, "memory": 8e9}, {"CPU": 4, "memory": 8e9}]


def demand(replicas=1, deployment=None, **scaling):
    return Demand(
        ModelConfig.model_validate(model_file("/m", scaling=scaling, deployment=deployment)), None, replicas
    )


@pytest.mark.parametrize(
    "demands",
    [
        [demand()] * 10,
        [demand(num_gpus_per_worker=0.1)] * 10,
        [demand(num_cpus_per_worker=4), demand(num_gpus_per_worker=1, num_cpus_per_worker=4)],
        [demand(num_workers=2, placement_strategy="STRICT_SPREAD")],
    ],
)
def test_what_fits(demands):
    assert find_shortfall(demands, NODES) is None


@pytest.mark.parametrize(
    ("demands", "words"),
    [
        ([demand(num_cpus_per_worker=6)], "needs 6 CPU on one node, but the most is 4 CPU"),
        ([demand(num_gpus_per_worker=0.6)] * 2, "has 0.4 GPU left by the other models"),
        ([demand(3, num_cpus_per_worker=3)], "min_replicas"),
        ([demand(num_workers=3, placement_strategy="STRICT_SPREAD")], "placement_strategy"),
        (
            [demand(num_workers=2, num_cpus_per_worker=3, placement_strategy="STRICT_PACK")],
            "placement_strategy",
        ),
        (
            [demand(deployment={"ray_actor_options": {"accelerator_type": "A10G"}})],
            "ray_actor_options.accelerator_type",
        ),
    ],
)
def test_what_does_not_fit_names_the_key(demands, words):
    assert words in find_shortfall(demands, NODES)


def test_only_a_replica_whose_room_would_help_gives_way():
    cold = {"autoscaling_config": {"min_replicas": 0}}
    needs = {
        "cpu": {"num_cpus_per_worker": 4},
        "gpu": {"num_gpus_per_worker": 1},
        "woken": {"num_gpus_per_worker": 1},
    }
    files = {app: model_file("/m", app, scaling=scaling, deployment=cold) for app, scaling in needs.items()}
    releases = {
        app: ModelVersion(config=ModelConfig.model_validate(file), footprint=None)
        for app, file in files.items()
    }
    worker, free = WorkerInfo(1, "node", "avx2", 0, "", None), {"node": {"memory": 8e9}}
    cpu, gpu, woken = (
        ReplicaReport(app, app, "", 1, "node", state, "", (worker,) * (state == "ready"), Load(), 0, 0)
        for app, state in (("cpu", "ready"), ("gpu", "ready"), ("woken", "waiting"))
    )
    assert choose_replica_to_evict([cpu, gpu, woken], releases, free, []) is gpu
    assert choose_replica_to_evict([cpu, woken], releases, free, []) is None
    assert choose_replica_to_evict([cpu, gpu, woken], releases, free, addable=[NODES[0]]) is None

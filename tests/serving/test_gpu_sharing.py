import pytest

from aviary.cluster import preflight
from aviary.cluster.capacity import Capacity
from aviary.cluster.gpu_sharing import assign_gpus
from aviary.config.schema import ModelConfig
from tests.support.engines import model_file


def model(name, replicas=1, **scaling):
    deployment = {"autoscaling_config": {"min_replicas": replicas}}
    return ModelConfig(engine_config={"model_id": name}, scaling_config=scaling, deployment_config=deployment)


def shares(gpus, *configs, running=()):
    placed = assign_gpus(configs, running, gpus)
    assert not any(config.scaling_config.leaves_device_open for config in placed)
    return [config.scaling_config.num_gpus_per_worker for config in placed]


def test_a_file_that_names_no_device_gets_the_gpus_that_are_free():
    assert shares(0, model("a")) == [0]
    assert shares(8, model("a"), model("b", num_workers=4), model("c", num_gpus_per_worker=0)) == [1, 1, 0]
    assert shares(1, model("a"), model("b", num_gpus_per_worker=1)) == [0, 1]
    assert shares(2, model("a", num_workers=4)) == [0]


def test_lone_workers_share_when_there_are_too_few():
    assert shares(1, model("a"), model("b", replicas=2)) == [0.333, 0.333]
    assert shares(3, model("a"), model("b"), model("c", num_workers=2)) == [0.5, 0.5, 1]


def test_a_rollover_stays_on_its_device_and_a_newcomer_takes_nobodys():
    running = [model("a").on_gpus(0.5), model("b").on_gpus(0.5)]
    assert shares(1, model("a"), model("c"), running=running) == [0.5, 0]


def test_more_replicas_never_move_a_running_model_to_cpus():
    pair = model("a", num_workers=2).on_gpus(1)
    assert shares(2, model("a", replicas=2, num_workers=2), running=[pair]) == [1]
    halves = [model("a").on_gpus(0.5), model("b").on_gpus(0.5)]
    assert shares(1, model("a", replicas=2), running=halves) == [0.5]
    assert shares(1, model("a", replicas=2), running=[model("a").on_gpus(1)]) == [0.5]


@pytest.mark.parametrize("has_cuda", [True, False])
def test_the_checks_place_a_model_and_say_why_it_gets_no_gpu(tiny, monkeypatch, has_cuda):
    monkeypatch.setattr(preflight, "torch_has_cuda", lambda: has_cuda)
    config, node = ModelConfig.model_validate(model_file(tiny)), {"CPU": 2, "GPU": 1, "memory": 1e10}
    checked = preflight.check_models([config], Capacity([node], []))
    [release], notes = checked.versions, checked.notes
    assert release.config.scaling_config.num_gpus_per_worker == has_cuda
    assert notes == ([] if has_cuda else ["tiny runs on CPUs, because this build of torch has no CUDA."])

"""No two models or adapters answer to one id, however they were applied."""

import asyncio

import pytest

from aviary.cluster.version import ModelVersion
from aviary.config.schema import ModelConfig
from aviary.deployers.ray.coordinator.registry import ModelEntry, Registry
from aviary.deployers.ray.coordinator.rollout import Rollouts
from aviary.errors import SetupError


def release(model, *adapters):
    engine = {"model_id": model, "lora_adapters": [{"model_id": adapter} for adapter in adapters]}
    return ModelVersion(config=ModelConfig(engine_config=engine), footprint=None)


def apply_beside_owl(new):
    registry = Registry()
    registry.models["owl"] = ModelEntry(release("owl", "owl-sql"), "app", 0)
    return asyncio.run(Rollouts(registry, lambda: None).apply(new, force=False))


@pytest.mark.parametrize(
    ("ids", "message"),
    [
        (["owl-sql"], "'owl-sql' is already used by an adapter of owl"),
        (["wren", "owl-sql"], "'owl-sql' is already used by an adapter of owl"),
        (["wren", "owl"], "'owl' is already used by a running model"),
    ],
)
def test_an_id_in_use_is_refused(ids, message):
    with pytest.raises(SetupError, match=message):
        apply_beside_owl(release(*ids))


def test_a_model_does_not_clash_with_itself():
    assert apply_beside_owl(release("owl", "owl-sql")) == "unchanged"

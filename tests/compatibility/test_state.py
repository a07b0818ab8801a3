"""The keys, aliases, usage and list of models that 26fe185 stored open whole."""

import json
import shutil
from pathlib import Path

import pytest

from aviary.deployers.ray.coordinator.saved import load_settings
from aviary.errors import SetupError
from aviary.service.accounts import ledger
from aviary.service.models.kept import DEFAULT_NAME, find_kept_models
from aviary.storage.store import FolderStore
from tests.support.engines import model_file
from tests.support.fake_deployer import FakeService

RELEASE = Path(__file__).with_name("26fe185")
RECORDED = json.loads((RELEASE / "guarded.json").read_text())


@pytest.fixture
def state(tmp_path, monkeypatch):
    monkeypatch.setattr(ledger, "today", lambda: RECORDED["usage"][0]["day"])
    return shutil.copytree(RELEASE / "guarded-state", tmp_path / "state")


def check_keys(service):
    service.apply(model_file("acme/wren", "wren"), model_file("acme/lark", "lark"))
    apis = {name: service.api("bird", key) for name, key in (RECORDED["keys"] | {"nobody": None}).items()}
    statuses = {name: api.send("/v1/completions", prompt="a").status_code for name, api in apis.items()}
    assert statuses == {"reader": 200, "spent": 429, "writer": 200, "gone": 401, "nobody": 401}


def test_keys_aliases_and_usage_open_and_a_spent_budget_stays_spent(state):
    with FakeService(state.parent) as service:
        names = RECORDED["usage"][0].keys()
        assert [{name: row[name] for name in names} for row in service.report("usage")["usage"]] == RECORDED[
            "usage"
        ]
        check_keys(service)
        assert "wren 90%, lark 10%" in service.command("alias")
        service.command("keys", "revoke", "writer")
    next((state / "usage-v1").iterdir()).unlink()
    with FakeService(state.parent) as service:
        service.apply(model_file("acme/wren", "wren"))
        service.api("wren", RECORDED["keys"]["spent"]).complete("a", 429)
        service.api("wren", RECORDED["keys"]["writer"]).complete("a", 401)
    (state / "service-v2/keys.json").unlink()  # The older file, in which that key works, must not stand in.
    with pytest.raises(SetupError, match="is missing"):
        FakeService(state.parent).start()


def test_an_empty_file_of_keys_does_not_open_the_service(state):
    (state / "service-v1/keys.json").write_bytes(b"")
    with pytest.raises(SetupError, match=r"service-v1/keys\.json"):
        FakeService(state.parent).start()


@pytest.mark.parametrize("name", [DEFAULT_NAME, "port-9000"])
def test_the_list_of_models_comes_back_with_its_history_and_on_its_runner(state, name):
    kept = find_kept_models(FolderStore(state), name)
    sizes = [each["wren"].deployment_config.max_ongoing_requests for each in (kept.serving, kept.before)]
    assert (list(kept.serving), sizes) == (["wren", "lark"], [2, 1])
    assert '"runner":"torch"' in kept.serving["lark"].model_dump_json(exclude_unset=True)


def test_usage_that_cannot_be_read_refills_no_budget(state):
    next((state / "usage-v1").iterdir()).write_bytes(b"")
    with FakeService(state.parent) as service:
        service.apply(model_file("acme/wren", "wren"))
        service.api("wren", RECORDED["keys"]["spent"]).complete("a", 503)
        service.api("wren", RECORDED["keys"]["writer"]).complete("a")
        assert "usage-v1" in service.status()["problems"][0]


def test_a_coordinator_finds_the_state_that_its_forerunner_had_opened():
    [settings] = load_settings(json.dumps(["/state", True, 0.5]).encode()).values()
    assert (settings.state, settings.service_name, settings.on_demand_gb) == ("/state", DEFAULT_NAME, 0.5)

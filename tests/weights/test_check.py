"""`aviary check` passes nothing that a missing package would keep from working."""

import json

from typer.testing import CliRunner

from aviary.cli.main import app
from aviary.cluster.capacity import Capacity
from aviary.cluster.preflight import check_models
from tests.support.seeing import make_seeing


def test_a_model_that_sees_needs_the_vision_extra(tmp_path, monkeypatch):
    make_seeing(tmp_path, "qwen3_vl")
    machine = Capacity([{"CPU": 8, "memory": 2**34}], [])
    monkeypatch.setattr("aviary.cli.check._preflight", lambda configs, _: check_models(configs, machine))
    monkeypatch.setattr("aviary.extras.find_spec", lambda _: None)
    result = CliRunner().invoke(
        app, ["check", "--model", str(tmp_path), "--json"], env={"AVIARY_ADMIN_KEY": None}
    )
    [found] = json.loads(result.stdout)["models"].values()
    assert (result.exit_code, found["lacks"]) == (1, ["images"])
    assert "pip install 'aviary-serve[vision]'" in found["error"]

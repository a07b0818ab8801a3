"""What `aviary run` does with the state that an earlier run left."""

import shutil
import subprocess

import pytest

from tests.service.conftest import GREEDY
from tests.support.engines import model_file
from tests.support.service import AVIARY, Service

EMBEDDED = ["--embedded"]


def refused_start(service, *arguments):
    command = [AVIARY, "run", *EMBEDDED, "--port", str(service.port), *arguments]
    result = subprocess.run(command, env=service.env, capture_output=True, text=True, timeout=120)
    assert result.returncode == 1 and "Traceback" not in result.stderr, result.stderr
    return result.stderr


def test_nothing_kept_is_lost_a_guard_comes_back_and_one_lost_model_keeps_no_other_down(
    tmp_path, tiny, other_tiny
):
    (keys := tmp_path / "keys.yaml").write_text("keys: [sk-file]")
    folders = {name: shutil.copytree(tiny, tmp_path / name) for name in ("sleeper", "warm")}
    sleeper = model_file(folders["sleeper"], "sleeper", deployment={"on_demand": True})
    service, guarded = Service(tmp_path), [*EMBEDDED, "--api-keys", str(keys)]
    with service.start(model_file(tiny, "owl"), sleeper, model_file(folders["warm"], "warm"), flags=guarded):
        service.apply(model_file(other_tiny, "owl"))
        service.api("owl", "sk-file").complete("owl")

    assert "has asked for keys, and this one has none" in refused_start(service, str(tiny))
    with service.start(model_file(tiny, "wren"), flags=guarded):
        assert list(service.status()["models"]) == ["wren"] and "also keeps" in service.output
        assert "status=200" in service.command("logs", "owl")  # From the first run.

    for folder in folders.values():
        shutil.rmtree(folder)
    with service.start(flags=EMBEDDED):
        service.api("owl").complete("owl", 401)
        api = service.api("owl", "sk-file")
        assert sorted(card["id"] for card in api.get("/v1/models")["data"]) == [
            "owl",
            "sleeper",
            "warm",
            "wren",
        ]
        for model, folder in folders.items():
            assert str(folder) in api.complete("owl", 503, model=model)["error"]["message"]
        service.command("rollback", "owl")
        assert api.text("owl", **GREEDY) == api.text("owl", model="wren", **GREEDY)

    keys.unlink()
    assert "keys.yaml" in refused_start(service)
    (tmp_path / "data/aviary/service-v2/keys.json").write_bytes(b"")
    assert "service-v2/keys.json" in refused_start(service, str(tiny))
    service.command("keys", "reset")
    with service.start(model_file(tiny, "wren"), flags=EMBEDDED):
        service.api("wren").complete("owl")


@pytest.mark.parametrize(
    ("arguments", "variables", "message"),
    [
        (["--host", "0.0.0.0"], {}, "--allow-anonymous"),
        ([], {"AVIARY_API_KEY": "same", "AVIARY_ADMIN_KEY": "same"}, "must differ"),
        (["--service-name", "../x"], {}, "--service-name"),
    ],
)
def test_an_unsafe_start_is_refused_before_anything_listens(tmp_path, tiny, arguments, variables, message):
    assert message in refused_start(Service(tmp_path, variables), str(tiny), *arguments)

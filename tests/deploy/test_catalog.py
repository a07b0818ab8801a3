import pytest
from typer.testing import CliRunner

from aviary.cli.main import app
from aviary.config.loader import load_models
from aviary.errors import SetupError
from tests.support.paths import ROOT

NAME = "SmolLM2-135M-Instruct"


def test_a_catalog_name_works_from_any_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    names = CliRunner().invoke(app, ["catalog"]).stdout.split()
    assert len(names) == len(list((ROOT / "models").rglob("*.yaml")))
    assert load_models([NAME]) == load_models([str(ROOT / f"models/{NAME}.yaml")])
    with pytest.raises(SetupError, match=rf"did you mean {NAME}\?"):
        load_models([f"models/{NAME}.yaml"])


def test_a_catalog_file_can_be_printed():
    assert CliRunner().invoke(app, ["catalog", NAME]).stdout == (ROOT / f"models/{NAME}.yaml").read_text()
    refusal = CliRunner().invoke(app, ["catalog", "../pyproject"])
    assert refusal.exit_code == 1 and "`aviary catalog` lists" in refusal.stderr

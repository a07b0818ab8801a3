import json

import pytest
from typer.testing import CliRunner

from aviary.cli.main import app
from aviary.config.catalog import catalog_files
from aviary.config.loader import load_models
from tests.support.paths import ROOT


@pytest.mark.parametrize("name", catalog_files())
def test_each_is_valid_documented_and_needs_no_hand_made_resource(name):
    result = CliRunner().invoke(
        app, ["check", "--config-only", "--json", "--model", str(catalog_files()[name])]
    )
    [found] = json.loads(result.stdout)["models"].values()
    assert found["config"]["scaling_config"]["resources_per_worker"] == {}
    assert found["config"]["deployment_config"]["ray_actor_options"]["resources"] == {}
    assert f"`{name}`" in (ROOT / "docs/models.md").read_text()


def test_they_load_together():
    assert len(load_models([str(ROOT / "models")])) >= 3

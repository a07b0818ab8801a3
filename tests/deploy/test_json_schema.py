import json

import pytest
import yaml
from jsonschema import Draft202012Validator
from typer.testing import CliRunner

from aviary.cli.main import app
from aviary.config.catalog import catalog_files
from aviary.config.loader import load_models
from aviary.errors import SetupError
from tests.support.paths import ROOT

SCHEMA = json.loads((ROOT / "docs/model.schema.json").read_text())


def test_the_published_schema_is_current():
    assert json.loads(CliRunner().invoke(app, ["schema"]).stdout) == SCHEMA, "run `make generated`"
    Draft202012Validator.check_schema(SCHEMA)


def test_the_shipped_files_follow_it():
    for path in [*catalog_files().values(), *(ROOT / "deploy/kuberay/models").iterdir()]:
        Draft202012Validator(SCHEMA).validate(yaml.safe_load(path.read_text()))


@pytest.mark.parametrize(
    ("engine", "rest", "is_valid"),
    [
        ("scheduler: null", "scaling_config: {num_workers: null}", True),
        ("generation: {stopping_sequences: END}", "", True),
        ("generation: {stopping_sequences: [END, 2]}", "", True),
        ("generation: {generate_kwargs: {typical_p: 0}}", "", False),
        ("generation: {generate_kwargs: {top_p: 1.5}}", "", False),
        ("model_init_kwargs: {quantize: int3}", "", False),
        ("s3_mirror_config: {anonymous: true}", "", False),
        ("", "scaling_config: {num_workers: 1024}", True),
        ("", "scaling_config: {num_workers: 1025}", False),
        ("", "scaling_config: {num_workers: 0}", False),
        ("", "scaling_config: {workers: 2}", False),
    ],
)
def test_it_agrees_with_the_loader(engine, rest, is_valid):
    file = yaml.safe_load(f"engine_config: {{model_id: a, {engine}}}\n{rest}")
    assert Draft202012Validator(SCHEMA).is_valid(file) == is_valid
    if is_valid:
        load_models([file])
    else:
        with pytest.raises(SetupError):
            load_models([file])

import codecs
import re

import pydantic
import pytest

from aviary.config.loader import load_models
from aviary.config.schema import ModelConfig
from aviary.errors import SetupError
from tests.support.paths import ROOT

CLEAN = """\
engine_config:
  model_id: acme/wren
  model_init_kwargs:
    revision: "0123456"
  scheduler:
    prefix_caching: false
    policy:
      max_total_tokens: 1000
  generation:
    generate_kwargs:
      temperature: 0.5
"""


@pytest.fixture
def load(tmp_path):
    def load(content):
        path = tmp_path / "wren.yaml"
        path.write_bytes(content.encode() if isinstance(content, str) else content)
        [config] = load_models([str(path)])
        return config

    return load


def test_a_key_set_to_false_takes_effect(load):
    assert load(CLEAN).engine_config.scheduler.prefix_caching is False
    assert load("engine_config: {model_id: a}").engine_config.scheduler.prefix_caching is True


def test_a_config_is_frozen(load):
    with pytest.raises(pydantic.ValidationError):
        load(CLEAN).engine_config.model_id = "lark"


@pytest.mark.parametrize(
    "saved",
    [
        codecs.BOM_UTF8 + CLEAN.encode(),
        CLEAN.encode("utf-16"),
        CLEAN.replace("\n", "\r\n"),
        CLEAN.replace("1000", "1e3"),
        CLEAN.replace("1000", '"1000"').replace("0.5", "'0.5'"),
        CLEAN.replace("1000", '"1e3"'),
        CLEAN.replace('"0123456"', "0123456"),
        CLEAN.replace("false", "False"),
        CLEAN.replace("  ", "\u00a0\u00a0"),
        f"---\n{CLEAN}scaling_config:\n---\n",
    ],
)
def test_a_file_as_people_save_it_reads_like_the_clean_one(load, saved):
    assert load(saved).model_dump() == load(CLEAN).model_dump()


@pytest.mark.parametrize(
    ("old", "new", "line", "words"),
    [
        (
            "max_total_tokens",
            "max_totl_tokens",
            8,
            "max_totl_tokens: unknown key; did you mean 'max_total_tokens'?",
        ),
        ("prefix_caching: false", "num_workers: 2", 6, "it belongs under scaling_config"),
        ("1000", "many", 8, "policy.max_total_tokens: must be a valid integer"),
        ("1000", "true", 8, "expected a number"),
        ('revision: "0123456"', "dtype: bflaot16", 4, "did you mean 'bfloat16'?"),
        ("  model_id: acme/wren\n", "", 1, "engine_config.model_id: this key is required"),
        ("engine_config:", "```yaml\nengine_config:", 1, "remove the code fence"),
        ("  generation:", "\tgeneration:", 9, "a tab; indent with spaces"),
        ("  generation:", "  model_id: again\n  generation:", 9, "'model_id' is already on line 2"),
        ("1000\n", "1000\n      max_input_length: 1000\n", 9, "max_input_length: leaves no room"),
        ("1000\n", "512\n      max_batch_total_tokens: 128\n", 9, "128 cannot hold one request"),
    ],
)
def test_a_mistake_names_its_file_line_key_and_fix(load, old, new, line, words):
    with pytest.raises(SetupError, match=rf"wren\.yaml:{line}: .*{re.escape(words)}"):
        load(CLEAN.replace(old, new))


@pytest.mark.parametrize(
    ("content", "words"),
    [
        ("", "empty"),
        ("#" * (2 << 20), "larger than the limit of 1 MiB"),
        ("[" * 5000 + "]" * 5000, "nested deeper"),
        ("a: &a [*a]", "nested deeper"),
        (
            "a0: &a0 [1]\n" + "".join(f"a{n + 1}: &a{n + 1} [*a{n}, *a{n}, *a{n}]\n" for n in range(25)),
            "values",
        ),
        (b"engine_config:\n  model_id: caf\xe9", "save the file as UTF-8"),
    ],
    ids=["empty", "large", "deep", "cyclic", "aliases", "latin-1"],
)
def test_limits_are_stated(load, content, words):
    with pytest.raises(SetupError, match=words):
        load(content)


def test_a_repeated_id_names_both_files(tmp_path):
    for name in ("a.yaml", "b.yml"):
        (tmp_path / name).write_text(CLEAN)
    with pytest.raises(
        SetupError, match=r"b\.yml:2: engine_config\.model_id: .* already used by .*a\.yaml:2"
    ):
        load_models([str(tmp_path)])


def test_arguments_may_be_folders_hub_ids_and_model_folders(tmp_path, tiny):
    (tmp_path / "a.yaml").write_text(CLEAN)
    (tmp_path / "._a.yaml").write_bytes(b"\0\5")
    (tmp_path / "off.yaml").write_text("enabled: false\nengine_config: {model_id: off}")
    configs = load_models([str(tmp_path), "acme/lark", str(tiny)])
    assert [config.model_id for config in configs] == ["acme/wren", "acme/lark", tiny.name]
    with pytest.raises(SetupError, match=r"no such file or folder; did you mean .*a\.yaml"):
        load_models([str(tmp_path / "aa.yaml")])


def test_the_manual_describes_every_key():
    manual = (ROOT / "docs/reference/model-file.md").read_text()
    schema = ModelConfig.model_json_schema()
    keys = {key for section in (schema, *schema["$defs"].values()) for key in section["properties"]}
    assert {key for key in keys if not re.search(rf"[`.]{key}[`.]", manual)} == set()

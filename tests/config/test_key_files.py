import pickle

import pytest
from typer.testing import CliRunner

from aviary.cli.main import app
from aviary.config.key_file import read_key_file
from aviary.config.service import digest_key, environment_keys
from aviary.errors import SetupError


def test_keys_come_from_the_environment_and_a_file_and_are_kept_only_as_digests(tmp_path, monkeypatch):
    monkeypatch.setenv("AVIARY_API_KEYS", "sk-one, sk-two")
    path = tmp_path / "keys.yaml"
    path.write_text("keys:\n  - 12345\n  - {key: sk-two, models: [wren], requests_per_minute: 5}\n")
    keys = {key.digest: key for key in (*environment_keys(), *read_key_file(path).keys)}
    assert set(keys) == {digest_key(text) for text in (b"sk-one", b"sk-two", b"12345")}
    assert keys[digest_key(b"sk-two")].requests_per_minute == 5
    assert b"sk-" not in pickle.dumps(keys)


@pytest.mark.parametrize(
    "content",
    [
        "keys: []",
        "keys:\n  - sk-secret\n  - sk-secret",
        "keys:\n  - key: sk-secret\n    tokens_per_minute: lots",
        "keys:\n  - sk-secret: {models: [a]}",
        "keys:\n  - key: sk-secret\n    models:",
        "keys:\n  - key: sk-secret\n    team:",
        "sk-secret",
        "keys: [sk-secret",
        'keys: ["${NOT_SET_ANYWHERE}"]',
        'keys: ["sk-secret-${HOME}"]',
        "keys: [$TEAM_KEY]",
        'keys: ["{{ vault_key }}"]',
        "keys: [os.environ/TEAM_KEY]",
        "keys: [{name: nobody}]",
        "keys: [{key_sha256: sk-secret}]",
        "keys: [sk-secret]\nteams: [{name: a}, {name: a}]",
    ],
)
def test_a_bad_file_is_refused_without_quoting_a_key(tmp_path, content):
    (tmp_path / "keys.yaml").write_text(content)
    with pytest.raises(SetupError, match=r"keys\.yaml:\d") as refusal:
        read_key_file(tmp_path / "keys.yaml")
    assert "sk-secret" not in str(refusal.value)


def test_check_names_only_the_real_mistakes(tmp_path):
    (path := tmp_path / "keys.yaml").write_text("keys:\n  - {key: a, expires: soon}\n  - {key: b, model: c}")
    result = CliRunner().invoke(app, ["check", "--api-keys", str(path)])
    assert result.exit_code == 1
    assert sorted(line.split("keys.yaml:")[1][0] for line in result.output.splitlines()) == ["2", "3"]
    path.write_text("keys: [a, b]")
    assert "valid. Keys: 2." in CliRunner().invoke(app, ["check", "--api-keys", str(path)]).output

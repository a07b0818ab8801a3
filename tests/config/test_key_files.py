import pickle

import pytest

from aviary.config.service import digest_key, load_keys
from aviary.errors import SetupError


def test_keys_come_from_the_environment_and_a_file_and_are_kept_only_as_digests(tmp_path, monkeypatch):
    monkeypatch.setenv("AVIARY_API_KEYS", "sk-one, sk-two")
    path = tmp_path / "keys.yaml"
    path.write_text("keys:\n  - 12345\n  - {key: sk-two, models: [wren], requests_per_minute: 5}\n")
    keys = {key.digest: key for key in load_keys(path)}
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
        "sk-secret",
        "keys: [sk-secret",
    ],
)
def test_a_bad_file_is_refused_without_quoting_a_key(tmp_path, content):
    (tmp_path / "keys.yaml").write_text(content)
    with pytest.raises(SetupError, match=r"keys\.yaml:\d") as refusal:
        load_keys(tmp_path / "keys.yaml")
    assert "sk-secret" not in str(refusal.value)

"""A service is open only where and when its operator meant it to be."""

import errno
import os

import pytest

from aviary.config.key_file import key_file_settings
from aviary.config.service import ApiKey, digest_key
from aviary.errors import SetupError
from tests.service.conftest import KEY, new_key, ok, refusal
from tests.support.engines import model_file
from tests.support.fake_deployer import READ_KEY, FakeService
from tests.support.service import eventually


def statuses(service, *keys):
    return [service.api(key=key).http.get("/v1/models").status_code for key in keys]


@pytest.fixture(scope="module")
def keyless(tmp_path_factory):
    settings = {"allowed_hosts": ["llm.internal"], "cors_origins": ["https://app.example"]}
    with FakeService(tmp_path_factory.mktemp("keyless"), **settings) as service:
        service.apply(model_file("acme/owl", "owl"))
        yield service.api("owl").http


@pytest.mark.parametrize(
    ("method", "headers", "setting"),
    [
        ("GET", {"host": "page.example:8000", "origin": "http://page.example:8000"}, "--allowed-host"),
        ("GET", {"host": "127.0.0.1.page.example"}, "--allowed-host"),
        ("GET", {"host": "page.example", "x-forwarded-host": "localhost"}, "--allowed-host"),
        ("POST", {"origin": "http://page.example"}, "--cors-origin"),
        ("POST", {"origin": "http://127.0.0.1:1"}, "--cors-origin"),
        ("POST", {"origin": "null"}, "--cors-origin"),
        ("GET", {"origin": "http://page.example"}, None),  # Its browser does not show it the answer.
        ("POST", {"host": "localhost:8000", "origin": "http://localhost:8000"}, None),
        ("POST", {"host": "[::1]:8000"}, None),
        ("POST", {"host": "LLM.internal:80"}, None),
        ("POST", {"origin": "https://app.example"}, None),
        ("POST", {"origin": "https://proxy.example", "x-forwarded-host": "proxy.example"}, None),
    ],
)
def test_with_no_keys_another_sites_page_is_refused(keyless, method, headers, setting):
    path, body = (
        ("/v1/files", None) if method == "GET" else ("/v1/completions", {"model": "owl", "prompt": "a"})
    )
    response = keyless.request(method, path, json=body, headers=headers)
    assert setting in refusal(response, 403) if setting else ok(response)
    assert keyless.get("/health", headers=headers).status_code == 200


def test_with_keys_any_name_is_answered(fake):
    ok(fake.api(key=KEY).http.get("/v1/models", headers={"host": "llm.example"}))


def test_a_network_is_served_only_with_keys_or_on_purpose(tmp_path):
    no_admin = {"host": "0.0.0.0", "admin_digest": None}  # The fake listens on loopback whatever it is told.
    with pytest.raises(SetupError, match="--allow-anonymous"):
        FakeService(tmp_path, **no_admin).start()
    with FakeService(tmp_path, allow_anonymous=True, **no_admin) as service:
        ok(service.api().http.get("/v1/models", headers={"host": "llm.example"}))
    with FakeService(tmp_path, host="0.0.0.0") as service:  # Its keys are to come from the admin routes.
        assert statuses(service, None, new_key(service, "first")) == [401, 200]
    with FakeService(tmp_path, allow_anonymous=True, **no_admin) as service:
        assert statuses(service, None) == [401]


KEY_FILE = f"""
teams: [{{name: web, requests_per_minute: 1000}}]
keys:
  - sk-stays
  - {{key: sk-goes, name: goes}}
  - {{key: "${{TEAM_KEY}}", name: from-variable, team: web}}
  - key_sha256: {digest_key(b"sk-hashed").hex()}
"""
IN_FILE = ("sk-stays", "sk-from-variable", "sk-hashed")


@pytest.fixture
def with_file(tmp_path, monkeypatch):
    monkeypatch.setenv("TEAM_KEY", "sk-from-variable")
    (path := tmp_path / "keys.yaml").write_text(KEY_FILE)
    settings = key_file_settings(path)
    monkeypatch.delenv("TEAM_KEY")  # As `aviary run` does, before it starts other processes.
    with FakeService(tmp_path, **settings) as service:
        yield service, path


@pytest.mark.parametrize(
    "mistake", ["  - {key: sk-new, tokens_per_minute: lots}\n", "  - {key: [sk-new\n", "\t- 'sk-new\n"]
)
def test_a_removal_from_the_key_file_counts_beside_a_mistake(with_file, mistake):
    service, path = with_file
    assert statuses(service, "sk-goes", *IN_FILE, "${TEAM_KEY}") == [200, 200, 200, 200, 401]
    path.write_text(KEY_FILE.replace("  - {key: sk-goes", "#  - {key: sk-goes") + mistake)
    eventually(lambda: statuses(service, "sk-goes") == [401], 5)
    assert statuses(service, *IN_FILE, "sk-new") == [200, 200, 200, 401]
    assert "keys.yaml:" in (status := service.command("status")) and "sk-" not in status
    assert "aviary_key_file_mistakes 1" in service.api(key=READ_KEY).http.get("/metrics").text
    [entry] = service.report("audit")["audit"]
    assert (entry["actor"], entry["action"], entry["subject"]) == (f"key file {path}", "key.revoke", "goes")
    path.write_text(KEY_FILE)
    eventually(lambda: service.status()["problems"] == [], 5)


@pytest.mark.parametrize("emptied", ["keys: []", "keys:\n  # - sk-stays\n", "\n", '{"keys": []}'])
def test_emptying_the_key_file_shuts_everyone_out(with_file, emptied):
    service, path = with_file
    path.write_text(emptied)
    eventually(lambda: statuses(service, "sk-stays", None) == [401, 401], 5)


def test_all_keys_are_listed_with_their_source_and_one_with_no_team_is_refused(with_file):
    service, path = with_file
    new_key(service, "issued")
    sources = {key["name"]: key["source"] for key in service.report("keys", "list")["keys"]}
    assert sources == {"issued": "command", None: "key file", "goes": "key file", "from-variable": "key file"}
    assert "comes from the key file" in service.command("keys", "revoke", "goes", status=1)
    path.write_text(KEY_FILE.replace("team: web", "team: wbe"))
    eventually(lambda: statuses(service, "sk-from-variable") == [401], 5)
    assert "Did you mean 'web'?" in service.status()["problems"][0]


def test_an_issued_key_keeps_its_limits_and_its_revocation_wherever_it_is_given_again(tmp_path):
    with FakeService(tmp_path) as service:
        limited, revoked = new_key(service, "limited", requests_per_minute=7), new_key(service, "revoked")
        service.command("keys", "revoke", "revoked")
    (path := tmp_path / "keys.yaml").write_text(f"keys: [{revoked}]")
    exported = [ApiKey(digest=digest_key(key.encode())) for key in (limited, revoked)]
    with FakeService(tmp_path, keys=exported, **key_file_settings(path)) as service:
        assert statuses(service, limited, revoked) == [200, 401]
        assert [key.requests_per_minute for key in service.core.directory.keys] == [7]
        assert [key["source"] for key in service.report("keys", "list")["keys"]] == ["command"] * 2
        service.command("keys", "revoke", "limited")
        assert statuses(service, limited) == [401]


def test_on_a_full_disk_a_revocation_holds_at_once_and_is_saved_later(fake, monkeypatch):
    key = new_key(fake, "leaked")

    def no_room(_):
        raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC))

    with monkeypatch.context() as full:
        full.setattr(os, "fsync", no_room)
        assert "not saved yet" in fake.command("keys", "revoke", "leaked", status=1)
        assert statuses(fake, key) == [401]
        assert "No space left" in fake.command("keys", "add", "other", status=1)
        assert "not saved yet" in fake.apply(model_file("acme/wren", "wren"), status=1)
        assert "keys.json is not saved yet" in fake.command("status")
        upload = fake.api(key=KEY).http.post("/v1/files", data={"purpose": "batch"}, files={"file": b"{}"})
        assert str(fake.state) not in refusal(upload, 503)
    eventually(lambda: fake.status()["problems"] == [], 10)
    with FakeService(fake.folder) as restarted:
        assert statuses(restarted, key) == [401]
        assert list(restarted.core.models.document.content.serving) == ["owl", "wren"]
        assert "key.revoke" in restarted.command("audit")


def test_a_key_for_some_models_sees_no_metrics_of_the_whole_service(fake):
    narrow = new_key(fake, "sees-one-model", models=["owl"])
    assert "\naviary_state_problems 0" in fake.api(key=KEY).http.get("/metrics").text
    lines = fake.api(key=narrow).http.get("/metrics").text.splitlines()
    samples = [line for line in lines if not line.startswith("#")]
    assert samples and all('model_id="owl"' in line for line in samples)

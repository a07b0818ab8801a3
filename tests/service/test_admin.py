"""Who may use the admin routes, and what a model file may not do there."""

import json
import re

import pytest

from aviary.api.admin.sent_files import GUARDED_KEYS
from aviary.config.json_schema import model_file_schema
from aviary.config.service import digest_key
from tests.service.conftest import KEY, WITH_KEY, new_key, ok, refusal
from tests.support.engines import model_file
from tests.support.fake_deployer import ADMIN_KEY, READ_KEY, FakeService, over_http


def test_each_credential_opens_only_its_own_routes(service):
    paths = ok(service.api(key=READ_KEY).http.get("/openapi.json"))["paths"]
    routes = [(method, re.sub(r"{.*}", "x", path)) for path, methods in paths.items() for method in methods]
    clients = {key: service.api(key=key).http for key in (None, KEY, READ_KEY, ADMIN_KEY)}
    assert sum(path.startswith("/admin/v1/") for _, path in routes) >= 20
    for method, path in routes:

        def status(key, method=method, path=path):
            return clients[key].request(method, path, json={}).status_code

        if path.startswith("/admin/"):
            assert (status(None), status(KEY)) == (401, 401), path
            assert status(READ_KEY) in ((200, 400, 404) if method == "get" else (403,)), path
        elif path != "/metrics" and status(None) == 401:
            assert (status(ADMIN_KEY), status(READ_KEY)) == (401, 401), path


def test_every_managing_command_works_over_http(service):
    def output(*arguments):
        return over_http(service, *arguments).output

    key = output("keys", "add", "a/b ..", "--expires", "2999-01-01").split()[-1]
    service.api("owl", key).complete("owl")
    assert "a/b .." in output("usage") and "environment" in output("keys", "list")
    assert "revoked" in output("keys", "revoke", "a/b ..") and "key.revoke" in output("audit")
    assert "owl" in output("status") and "model=" in output("logs", "owl")
    assert "short: owl 100%" in output("alias", "short", "owl")
    assert "short: removed" in output("alias", "short", "--remove")
    assert key not in json.dumps(ok(service.admin().get("/audit")))


def test_without_its_credential_it_is_off_and_with_it_an_open_service_still_refuses_it_inference(tmp_path):
    with FakeService(tmp_path / "off", admin_digest=None, admin_read_digest=None) as off:
        assert "AVIARY_ADMIN_KEY" in refusal(off.admin().get("/keys"), 404)
        assert "/admin/" not in off.api().http.get("/openapi.json").text
    with FakeService(tmp_path) as service:
        service.apply(model_file("acme/owl", "owl"))
        service.api("owl").complete("owl")
        service.api("owl", ADMIN_KEY).complete("owl", 401)
        assert "admin credential" in refusal(
            service.admin().post("/keys", json={"name": "a", "key": ADMIN_KEY})
        )


UNSAFE = {
    "trust_remote_code": {"model_init_kwargs": {"trust_remote_code": True}},
    "runtime_env": {"runtime_env": {"env_vars": {"HF_ENDPOINT": "http://127.0.0.1:9"}}},
    "endpoint_url": {"s3_mirror_config": {"bucket_uri": "s3://a/b", "endpoint_url": "http://127.0.0.1:9"}},
    "folder": {"hf_model_id": "/etc"},
    "relative folder": {"hf_model_id": "../weights"},
    "folder that looks like an id": {"hf_model_id": "aviary/api"},
    "home": {"hf_model_id": "~/weights"},
    "way out of a folder": {"hf_model_id": "/models/../etc"},
    "adapter": {"lora_adapters": [{"model_id": "sql", "hf_model_id": "/etc"}]},
    "draft": {"speculation": {"method": "draft", "model_id": "/etc"}},
    "revision": {"model_init_kwargs": {"revision": "../../x"}},
}


@pytest.fixture(scope="module")
def strict(tmp_path_factory):
    with FakeService(tmp_path_factory.mktemp("strict"), admin_allow=["/models"], **WITH_KEY) as service:
        yield service


@pytest.mark.parametrize("case", UNSAFE)
def test_a_sent_file_cannot_run_code_read_files_or_send_secrets(strict, case):
    file = {"engine_config": {"model_id": "wren", "hf_model_id": "acme/wren"} | UNSAFE[case]}
    refusal(strict.admin().put("/models/wren", json=file), 403)
    refusal(strict.admin().post("/apply", json={"models": [file], "dry_run": True}), 403)
    assert strict.status()["models"] == {}


def test_the_operator_can_allow_a_folder_and_a_key(tmp_path):
    with FakeService(tmp_path, admin_allow=["/models", "trust_remote_code"]) as service:
        file = model_file("/models/wren", "wren", init={"trust_remote_code": True})
        ok(service.admin().put("/models/wren", json=file))
        file["deployment_config"] = {"ray_actor_options": {"runtime_env": {"pip": ["x"]}}}
        assert "--admin-allow runtime_env" in refusal(service.admin().put("/models/wren", json=file), 403)


# Keys with free text that `check_sent_file` looks at, or that can neither run, read nor send anything.
CHECKED = {"model_id", "hf_model_id", "revision", "lora_source"}
CHECKED |= {"url", "api_key_env", "model", "headers", "extra_body"}  # The last three go only to that URL.
CHECKED |= {"config_overrides"}  # Its keys that name code or files are refused for any file.
HARMLESS = {
    *("model_url", "model_description", "rerank_prompt", "bucket_uri", "stopping_sequences", "chat_template"),
    *("chat_template_kwargs", "system", "user", "assistant", "trailing_assistant", "default_system_message"),
    *(
        "start",
        "end",
        "topology",
        "accelerator_type",
        "aliases",
        "fallbacks",
        "resources",
        "resources_per_worker",
    ),
}


def test_every_key_with_free_text_has_been_judged():
    def has_free_text(node):
        is_free = (
            node.get("type") in ("string", "object") and not {"enum", "const", "properties"} & node.keys()
        )
        inner = [*node.get("anyOf", ()), *filter(None, [node.get("items")])]
        return is_free or any(map(has_free_text, inner))

    schema = model_file_schema()
    sections = [schema, *(each for name, each in schema["$defs"].items() if name != "Price")]
    free = {
        name for each in sections for name, key in each.get("properties", {}).items() if has_free_text(key)
    }
    assert free - CHECKED - HARMLESS - GUARDED_KEYS.keys() == set()


def test_a_key_can_be_given_as_its_hash_and_mistakes_are_named(fake):
    admin = fake.admin()
    assert new_key(fake, "hashed", key_sha256=digest_key(b"sk-mine").hex()) is None
    fake.api("owl", "sk-mine").complete("owl")
    assert "already a key named" in refusal(admin.post("/keys", json={"name": "hashed"}), 409)
    assert "placeholder" in refusal(admin.post("/keys", json={"name": "a", "key": "${HOME}"}))
    assert "name is required" in refusal(admin.post("/keys", json={}))
    assert "Did you mean 'hashed'?" in refusal(admin.delete("/keys/hashde"), 404)
    assert "Make them agree" in refusal(admin.put("/models/lark", json=model_file("acme/wren", "wren")))


def test_the_audit_log_is_read_a_page_at_a_time(fake):
    for number in range(5):
        new_key(fake, str(number))
    first = ok(fake.admin().get("/audit", params={"limit": 3}))
    rest = ok(fake.admin().get("/audit", params={"after": first["data"][-1]["id"]}))
    assert (first["has_more"], rest["has_more"]) == (True, False)
    assert [entry["subject"] for entry in first["data"] + rest["data"]] == [*"43210", "owl"]

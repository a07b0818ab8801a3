"""Apply, rollover, prune and names, the same on every deployer."""

import shutil
from collections import Counter

import pytest
import yaml

from tests.service.conftest import GREEDY, KEY, new_key, ok, owl_file, refusal
from tests.support.engines import model_file
from tests.support.fake_deployer import over_http
from tests.support.streams import SteadyLoad


def pids(service, model):
    return [worker["pid"] for replica in service.replicas(model) for worker in replica["workers"]]


def test_a_script_with_only_the_url_manages_it_under_load(service, tiny, other_tiny, tmp_path):
    admin, api = service.admin(), service.api("chat", KEY)
    ok(admin.put("/aliases/chat", json={"models": "owl"}))
    first = api.text("owl", **GREEDY)
    with SteadyLoad(lambda _: api.text("owl", **GREEDY), clients=2) as load:
        added = ok(admin.put("/models/birds/wren", json=model_file(other_tiny, "birds/wren")))
        assert (added["outcome"], added["state"]) == ("added", "ready")
        issued = service.api("chat", new_key(service, "ci", models=["chat"]))
        assert ok(admin.put("/aliases/chat", json={"models": {"birds/wren": 1}}))["models"] == {
            "birds/wren": 1
        }
        second = issued.text("owl", **GREEDY)
        [row] = ok(admin.get("/usage", params={"key": "ci"}))["data"]
        assert (row["model"], row["requests"], row["completion_tokens"]) == ("birds/wren", 1, 6)
        ok(admin.delete("/keys/ci"))
        issued.complete("owl", 401)

        # A version that cannot start leaves the old one serving.
        broken = shutil.copytree(tiny, tmp_path / "broken")
        (broken / "model.safetensors").write_bytes(b"")
        refusal(admin.put("/models/birds/wren", json=model_file(broken, "birds/wren")))
        assert api.text("owl", **GREEDY) == second != first

        assert (
            ok(admin.put("/models/birds/wren", json=model_file(tiny, "birds/wren")))["outcome"]
            == "rolled over"
        )
        assert api.text("owl", **GREEDY) == first
        assert "birds/wren: rolled over" in over_http(service, "rollback", "birds/wren").output
        assert api.text("owl", **GREEDY) == second
    assert load.errors == [] and set(load.answers) == {first, second}

    entries = ok(admin.get("/audit", params={"limit": 6}))["data"][::-1]
    assert [(entry["action"], entry["subject"]) for entry in entries] == [
        ("model.apply", "birds/wren"),
        ("key.add", "ci"),
        ("alias.set", "chat"),
        ("key.revoke", "ci"),
        ("model.apply", "birds/wren"),
        ("model.rollback", "birds/wren"),
    ]
    assert entries[4]["details"]["changed"] == ["engine_config.hf_model_id"]
    assert entries[0]["actor"] == "admin key from 127.0.0.1" and ", as user " in entries[-1]["actor"]


def test_routing_keys_restart_nothing_and_prune_removes_what_the_files_lack(
    service, tiny, other_tiny, tmp_path
):
    service.apply(wren := model_file(other_tiny, "birds/wren"))
    before, edits = (
        pids(service, "birds/wren"),
        {"aliases": ["small"], "fallbacks": ["owl"], "price": {"input": 2}},
    )
    (tmp_path / "owl.yaml").write_text(yaml.safe_dump(owl_file(tiny)))
    (tmp_path / "wren.yaml").write_text(yaml.safe_dump(wren | edits))
    assert {"owl: unchanged", "birds/wren: updated"} <= set(service.apply(tmp_path).splitlines())
    assert service.api("small", KEY).complete("owl", **GREEDY)["model"] == "birds/wren"
    assert pids(service, "birds/wren") == before

    (tmp_path / "wren.yaml").write_text(yaml.safe_dump(wren | {"enabled": False}))
    assert "birds/wren stays, though its file has `enabled: false`" in service.apply(tmp_path)
    (tmp_path / "wren.yaml").unlink()
    assert "birds/wren: would be removed" in service.apply(tmp_path, flags=["--prune", "--dry-run"])
    assert pids(service, "birds/wren") == before
    assert "birds/wren: removed" in service.apply(tmp_path, flags=["--prune"])
    assert list(service.status()["models"]) == ["owl"]


def test_a_folder_that_lacks_a_model_says_so(fake, tmp_path):
    (folder := tmp_path / "models").mkdir()
    (folder / "wren.yaml").write_text(yaml.safe_dump(model_file("acme/wren", "wren")))
    assert "owl stays, though the files do not have it" in fake.apply(folder)
    assert "stays" not in fake.apply(folder / "wren.yaml")


def test_a_failed_apply_prunes_nothing(fake):
    output = fake.apply(
        model_file("acme/broken", "wren"), model_file("acme/lark", "lark"), flags=["--prune"], status=1
    )
    assert "lark: added" in output and "weights are broken" in output
    assert sorted(fake.status()["models"]) == ["lark", "owl"]


def test_with_no_room_for_both_requests_wait_for_the_swap_and_a_failure_restores_the_old_version(fake):
    fake.deployer.room, api = 1, fake.api("owl", KEY)
    first = api.text("owl", **GREEDY)
    with SteadyLoad(lambda _: api.text("owl", **GREEDY)) as load:
        assert "previous version has been restored" in fake.apply(model_file("acme/broken", "owl"), status=1)
        assert api.text("owl", **GREEDY) == first
        fake.apply(model_file("acme/other", "owl"))
        second = api.text("owl", **GREEDY)
        fake.apply(model_file("acme/wren", "wren"), model_file("acme/other", "owl"), flags=["--dry-run"])
    assert load.errors == [] and set(load.answers) <= {first, second} and first != second
    assert "owl: removed" in fake.apply(model_file("acme/wren", "wren"), flags=["--prune"])


def test_a_stream_ends_on_the_version_that_it_began_on(fake):
    lines = fake.api("owl", KEY).lines("/v1/completions", prompt="owl", max_tokens=400)
    first = next(lines)
    fake.apply(model_file("acme/other", "owl"))
    texts = [yaml.safe_load(line[6:])["choices"][0]["text"] for line in (first, *lines) if "choices" in line]
    assert len(words := "".join(texts).split()) == 400 and len(set(words)) == 1


@pytest.mark.parametrize(
    ("file", "message"),
    [
        (model_file("acme/wren", "wren") | {"fallbacks": ["olw"]}, "no model 'olw'. Did you mean 'owl'?"),
        (model_file("acme/wren", "wren") | {"fallbacks": ["openai/gpt-4o"]}, "no model 'openai/gpt-4o'"),
        (model_file("acme/embedder", "wren") | {"fallbacks": ["owl"]}, "wren embeds, and owl generates text"),
        (model_file("acme/wren", "wren") | {"aliases": ["owl"]}, "'owl' is a model's own id"),
        (
            model_file("acme/wren", "wren", lora_adapters=[{"model_id": "owl"}]),
            "already used by a running model",
        ),
    ],
)
def test_a_name_that_leads_nowhere_or_is_taken_is_refused(fake, file, message):
    for flags in ([], ["--dry-run"]):
        assert message in fake.apply(file, flags=flags, status=1)
    assert list(fake.status()["models"]) == ["owl"]


def test_names_in_commands_are_checked(fake):
    fake.apply(
        model_file("acme/embedder", "vectors"), model_file("acme/a", "a", lora_adapters=[{"model_id": "sql"}])
    )
    fake.command("alias", "chat", "owl")
    assert "Did you mean 'chat'?" in fake.command("keys", "add", "t", "--model", "chta", status=1)
    assert "Did you mean 'chat'?" in fake.command("teams", "add", "t", "--model", "chta", status=1)
    assert "vectors embeds" in fake.command("alias", "mixed", "owl", "vectors", status=1)
    assert "already used by an adapter of a" in fake.apply(model_file("acme/sql", "sql"), status=1)
    assert fake.command("remove", "a", "nobody", status=1).count("removed") == 0


def test_an_alias_shows_what_really_serves_and_can_be_rolled_back(fake):
    fake.apply(model_file("acme/owl", "owl", lora_adapters=[{"model_id": "owl-sql"}]))
    fake.command("alias", "chat", "owl")
    assert "no other models" in fake.command("rollback", "chat", status=1)
    assert "owl 70%, owl-sql 30%" in fake.command("alias", "chat", "owl=70", "owl-sql=30")
    fake.command("rollback", "owl")
    assert "chat: owl 100% (not being served: owl-sql)" in fake.command("alias")
    fake.command("rollback", "chat")
    assert fake.command("alias").strip() == "chat: owl 100%"


def test_a_split_divides_prompts_that_begin_alike_and_keeps_a_conversation_on_its_side(fake):
    fake.apply(model_file("acme/wren", "wren"))
    fake.command("alias", "both", "owl=50", "wren=50")
    api, opening = fake.api("both", KEY), "Once upon a time. " * 16
    prompts = Counter(api.complete(f"{opening}{at}", max_tokens=1)["model"] for at in range(100))
    system = [{"role": "system", "content": opening}]
    chats = [[*system, {"role": "user", "content": str(at)}] for at in range(100)]
    sides = [api.chat(chat, max_tokens=1)["model"] for chat in chats]
    assert 25 <= prompts["owl"] <= 75 and 25 <= sides.count("owl") <= 75
    later = [{"role": "assistant", "content": "Yes."}, {"role": "user", "content": "And?"}]
    assert [api.chat(chat + later, max_tokens=1)["model"] for chat in chats[:20]] == sides[:20]

"""Keys, usage, names and restarts on one service. The tests run in order."""

import csv
import os
import signal
import time
from collections import Counter
from types import SimpleNamespace

import pytest

from aviary.config.service import ServiceConfig
from aviary.service.accounts import key_sources
from tests.support.engines import model_file
from tests.support.service import Service, eventually, kill_all, with_faults
from tests.support.streams import SteadyLoad
from tests.support.wire import user

IN_FILE, DELETED = "sk-in-the-file", "sk-deleted"
GREEDY = {"max_tokens": 6, "temperature": 0, "ignore_eos": True}


@pytest.fixture(scope="module")
def service(tmp_path_factory, flags, tiny, other_tiny):
    folder = tmp_path_factory.mktemp("day")
    (folder / "keys.yaml").write_text(f"keys: [{IN_FILE}, {DELETED}]")
    narrow = {"max_ongoing_requests": 1, "max_queued_requests": 0}
    spilling = model_file(tiny, "narrow", deployment=narrow, runtime_env=with_faults()) | {
        "fallbacks": ["wren"]
    }
    with Service(folder) as service:
        service.flags, service.keys = flags, {}
        models = model_file(tiny, "owl") | {"aliases": ["declared"]}, model_file(other_tiny, "wren"), spilling
        yield service.start(*models, flags=[*flags, "--api-keys", str(folder / "keys.yaml")])


def statuses(service, key):
    """On new connections, so that every router is asked."""
    return {service.api(key=key).http.get("/v1/models").status_code for _ in range(6)}


def add_key(service, name, *flags):
    service.keys[name] = service.report("keys", "add", name, *flags)["key"]
    return service.keys[name]


def usage_of(service, name):
    rows = service.report("usage", "--key", name)["usage"]
    return [sum(row[count] for row in rows) for count in ("requests", "prompt_tokens", "completion_tokens")]


def test_keys_come_and_go_live_and_only_their_hashes_are_kept(service):
    assert statuses(service, key := add_key(service, "brief")) == {200}
    assert "already a key" in service.command("keys", "add", "brief", status=1)
    assert all(key.encode() not in path.read_bytes() for path in (service.folder / "data").rglob("*.json"))
    service.command("keys", "revoke", "brief")
    assert statuses(service, key) == {401}
    assert "revoked" in service.command("keys", "list")
    (service.folder / "keys.yaml").write_text(f"keys: [{IN_FILE}]")
    eventually(lambda: statuses(service, DELETED) == {401})
    assert statuses(service, IN_FILE) == {200}
    (service.folder / "keys.yaml").write_text(f"keys: [{IN_FILE}, broken")
    eventually(lambda: "The key file has a mistake" in str(service.status()["problems"]))
    assert (statuses(service, DELETED), statuses(service, IN_FILE)) == ({401}, {200})


def test_an_edit_of_the_key_file_is_noticed_within_a_second(tmp_path, monkeypatch):
    (path := tmp_path / "keys.yaml").write_text(f"keys: [{IN_FILE}, {DELETED}]")
    (source := key_sources.KeySource(ServiceConfig(key_file=path))).read()
    path.write_text(f"keys: [{IN_FILE}]")
    # The service looks at least once between this moment and the end of the second.
    moment = path.stat().st_ctime + 1 - key_sources.LOOK_S
    monkeypatch.setattr(key_sources, "time", SimpleNamespace(time=lambda: moment))
    assert key_sources.LOOK_S < 1 and source.has_changed()


def test_a_budget_stops_a_key_and_usage_equals_the_answers(service):
    api = service.api("owl", add_key(service, "=team", "--tokens-per-month", "60", "--expires", "2999-01-01"))
    whole = api.complete([11] * 20, **GREEDY)["usage"]
    streamed = api.chunks("owl", stream_options={"include_usage": True}, max_tokens=50, ignore_eos=True)[-1][
        "usage"
    ]
    service.used = [2, *(whole[name] + streamed[name] for name in ("prompt_tokens", "completion_tokens"))]
    assert usage_of(service, "=team") == service.used
    assert api.complete("owl", 429)["error"]["code"] == "insufficient_quota"
    [own] = api.http.get("/v1/usage").json()["data"]
    assert (own["model"], own["completion_tokens"]) == ("owl", 56)
    assert service.api(key=IN_FILE).http.get("/v1/usage").json()["data"] == []
    [row] = csv.DictReader(service.command("usage", "--csv").splitlines())
    assert (row["key"], row["requests"]) == ("'=team", "2")


def test_a_split_and_a_rollback_run_under_load_and_each_answer_is_its_models(service, tiny, other_tiny):
    api = service.api("declared", IN_FILE)
    texts = {model: api.text("owl", model=model, **GREEDY) for model in ("owl", "wren")}
    assert texts["owl"] != texts["wren"]

    def ask(_):
        answer = api.complete("owl", **GREEDY)
        return answer["model"], answer["choices"][0]["text"]

    with SteadyLoad(ask, clients=2) as load:
        assert "owl 90%, wren 10%" in service.command("alias", "declared", "owl=90", "wren=10")
        served = Counter(api.chat(f"Question {at}", max_tokens=1)["model"] for at in range(150))
        turns = [*user("Question 3"), {"role": "assistant", "content": "Yes"}]
        assert len({api.chat(turns + user(f"And {at}?"), max_tokens=1)["model"] for at in range(20)}) == 1
    assert load.errors == [] and set(load.answers) <= texts.items()
    assert 5 <= served["wren"] <= 30 and served.total() == served["owl"] + served["wren"]
    assert "no other version" in service.command("rollback", "wren", status=1)
    with SteadyLoad(lambda _: api.text("owl", model="wren", **GREEDY), clients=1) as load:
        service.apply(model_file(tiny, "wren"))
        assert api.get("/v1/models/wren")["checkpoint"] == service.model("wren")["checkpoint"] == str(tiny)
        assert api.get("/v1/models/wren")["revision"] == service.model("owl")["revision"]
        service.command("rollback", "wren")
    assert load.errors == [] and set(load.answers) == set(texts.values())
    assert api.text("owl", model="wren", **GREEDY) == texts["wren"]
    assert service.model("wren")["revision"] != service.model("owl")["revision"]


def test_a_fallback_answers_while_a_model_is_full_or_down(service):
    api = service.api("narrow", IN_FILE)
    assert api.complete("owl", **GREEDY)["model"] == "narrow"
    with SteadyLoad(lambda _: api.complete("owl", **GREEDY)["model"], clients=3) as load:
        eventually(lambda: {"narrow", "wren"} <= set(load.answers))
        os.kill(service.replicas("narrow")[0]["workers"][0]["pid"], signal.SIGKILL)
        eventually(lambda: service.replicas("narrow")[0]["restarts"])
    assert load.errors == []
    assert (
        "state=recovering" in (lines := service.command("logs", "narrow", "-n", "5000"))
        and "model=owl" not in lines
    )


def test_a_bare_run_brings_back_the_models_names_keys_and_usage(service):
    assert service.command("remove", "narrow", "nobody", status=1).count("removed") == 0
    service.command("remove", "narrow", "wren")
    late = service.api("owl", add_key(service, "late"))
    tokens = late.complete([11] * 9, **GREEDY)["usage"]["prompt_tokens"]
    time.sleep(5)  # The most that a kill may lose.
    processes = service.processes()
    service.close_probe()
    kill_all(processes)
    service.process.wait()
    (service.folder / "keys.yaml").write_text(f"keys: [{IN_FILE}]")
    service.start(flags=service.flags)
    assert statuses(service, IN_FILE) == {200}
    assert [card["id"] for card in service.api(key=service.keys["late"]).get("/v1/models")["data"]] == [
        "owl",
        "declared",
    ]
    assert (usage_of(service, "=team"), usage_of(service, "late")) == (service.used, [1, tokens, 6])
    service.api("owl", service.keys["=team"]).complete("owl", 429)
    for name in ("=team", "late"):
        service.command("keys", "revoke", name)
    assert statuses(service, None) == statuses(service, service.keys["late"]) == {401}

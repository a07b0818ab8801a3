"""Budgets, teams and usage, the same on every deployer."""

import csv
from concurrent.futures import ThreadPoolExecutor
from decimal import Decimal

import pytest

from aviary.service.meter import GRACE_TOKENS
from tests.service.conftest import GREEDY, KEY, new_key, ok, refusal
from tests.support import batches
from tests.support.fake_deployer import READ_KEY, over_http

LONG = {"prompt": [11, 12], "max_tokens": 200, "ignore_eos": True}


def spent(service, **wanted):
    rows = ok(service.admin().get("/usage", params=wanted))["data"]
    return sum(row["prompt_tokens"] + row["completion_tokens"] for row in rows)


def in_one_request(service, key):
    answer = service.api("owl", key).send("/v1/completions", n=128, **LONG)
    assert "budget" in answer.headers["x-aviary-warning"]
    return ok(answer)["usage"]["total_tokens"]


def in_forty_at_once(service, key):
    api = service.api("owl", key)
    with ThreadPoolExecutor(40) as threads:
        answers = list(threads.map(lambda _: api.send("/v1/completions", **LONG).json(), range(40)))
    assert {answer["error"]["code"] for answer in answers if "error" in answer} == {"insufficient_quota"}
    return sum(answer["usage"]["total_tokens"] for answer in answers if "usage" in answer)


def in_a_batch(service, key):
    client, rows = service.client(key), [batches.request(at, model="owl", **LONG) for at in range(40)]
    batch = batches.wait_for(client, batches.submit(client, batches.jsonl(rows)))
    assert batch.request_counts.failed == 39
    return batch.usage.total_tokens


@pytest.mark.parametrize("spend", [in_one_request, in_forty_at_once, in_a_batch])
def test_a_budget_is_passed_by_no_more_than_its_grace(service, spend):
    key = new_key(service, spend.__name__, tokens_per_month=100)
    served = spend(service, key)
    assert 100 <= served == spent(service, key=spend.__name__) <= 100 + GRACE_TOKENS
    api = service.api("owl", key)
    assert api.complete("owl", 429)["error"]["code"] == "insufficient_quota"
    upload = api.http.post("/v1/files", data={"purpose": "batch"}, files={"file": b"{}"})
    assert ok(upload, 429)["error"]["code"] == "insufficient_quota"


def test_a_prompt_beyond_the_budget_is_refused_and_costs_nothing(service):
    api = service.api("owl", new_key(service, "reader", tokens_per_month=100))
    assert "needs more than is left" in api.complete([11] * 500, 429)["error"]["message"]
    assert api.complete([11] * 5, **GREEDY)["usage"]["total_tokens"] == spent(service, key="reader") == 11


def test_many_small_requests_all_fit_in_a_budget_that_holds_them(service):
    api = service.api("owl", new_key(service, "busy", tokens_per_month=400))
    with ThreadPoolExecutor(30) as threads:
        list(threads.map(lambda _: api.complete([11, 12], **GREEDY), range(30)))
    assert spent(service, key="busy") == 30 * 8


def test_a_teams_keys_share_its_budget_so_a_new_key_brings_no_new_one(service):
    admin = service.admin()
    ok(admin.post("/teams", json={"name": "search", "tokens_per_month": 16, "models": ["owl"]}))
    service.api("owl", new_key(service, "app", team="search")).complete([11, 12], **GREEDY)
    ok(admin.delete("/keys/app"))
    second = service.api("owl", new_key(service, "app", team="search"))
    second.complete([11, 12], **GREEDY)
    assert "team has used its 16 tokens" in second.complete("owl", 429)["error"]["message"]

    rows = ok(admin.get("/usage", params={"team": "search"}))["data"]
    listed = [key["id"] for key in ok(admin.get("/keys"))["data"] if key["name"] == "app"]
    assert sorted(row["key_id"] for row in rows) == sorted(listed) and len(set(listed)) == 2
    assert second.http.get("/v1/usage").json()["team"]["tokens_this_month"] == 16
    series = 'aviary_team_tokens_total{model_id="owl",team="search"} 16'
    assert series in service.api(key=READ_KEY).http.get("/metrics").text
    assert "search" not in service.api(key=KEY).http.get("/metrics").text

    assert "still has the key 'app'" in refusal(admin.delete("/teams/search"), 409)
    over_http(service, "teams", "set", "search", "--tokens-per-month", "17")
    second.complete([11, 12], **GREEDY)


def test_cost_is_exact_and_a_budget_can_be_money(service):
    api = service.api("owl", new_key(service, "payer", cost_per_month=0.000006))
    for _ in range(3):  # Each costs 2 * 0.1 + 6 * 0.3 millionths.
        api.complete([11, 12], **GREEDY)
    assert "budget of 0.000006" in api.complete("owl", 429)["error"]["message"]
    assert [row["cost"] for row in api.http.get("/v1/usage").json()["data"]] == [0.000006]
    [row] = csv.DictReader(over_http(service, "usage", "--key", "payer", "--csv").stdout.splitlines())
    assert Decimal(row["cost"]) == Decimal("0.000006") and "e" not in row["cost"].lower()


def test_a_teams_keys_share_its_rate_limit_and_models(fake):
    fake.command("alias", "chat", "owl")
    fake.command("teams", "add", "web", "--requests-per-minute", "3", "--model", "chat")
    apis = [fake.api("chat", fake.report("keys", "add", name, "--team", "web")["key"]) for name in "ab"]
    assert [card["id"] for card in apis[0].get("/v1/models")["data"]] == ["chat"]
    assert [api.send("/v1/completions", prompt="owl").status_code for api in apis * 2] == [200, 200, 200, 429]
    assert "Did you mean 'web'?" in fake.command("keys", "add", "c", "--team", "wbe", status=1)
    assert "already a team" in fake.command("teams", "add", "web", status=1)
    assert "a, b" in fake.command("teams", "list")


def test_long_streams_that_share_a_budget_end_with_an_error_and_not_in_silence(fake):
    api = fake.api("owl", new_key(fake, "long", tokens_per_month=1500))

    def stream(_):
        return list(api.lines("/v1/completions", prompt=[11], max_tokens=1000))

    with ThreadPoolExecutor(3) as threads:
        streams = ["".join(lines) for lines in threads.map(stream, range(3))]
    assert all("insufficient_quota" in text or '"length"' in text for text in streams)
    assert 1400 < spent(fake, key="long") <= 1500 + GRACE_TOKENS


def test_a_key_sees_only_its_own_usage_and_no_filter_is_ignored(fake):
    api = fake.api("owl", new_key(fake, "mine"))
    api.complete("owl")
    assert len(ok(api.http.get("/v1/usage?key=mine&model=owl"))["data"]) == 1
    assert ok(api.http.get("/v1/usage?model=wren"))["data"] == []
    assert "only its own" in refusal(api.http.get("/v1/usage?key=other"), 403)
    assert "colour is not known" in refusal(api.http.get("/v1/usage?colour=red"))

"""Services that share a state act as one."""

from concurrent.futures import ThreadPoolExecutor

import pytest

from tests.service.conftest import GREEDY, new_key, ok
from tests.support.engines import model_file
from tests.support.fake_deployer import FakeService
from tests.support.s3 import needs_s3
from tests.support.service import eventually

WITHIN_S = 5


@pytest.fixture(params=["folder", pytest.param("bucket", marks=[needs_s3, pytest.mark.slow])])
def state(request, tmp_path):
    return request.getfixturevalue("bucket_state") if request.param == "bucket" else str(tmp_path / "state")


def test_no_change_is_lost_a_revocation_spreads_and_a_budget_is_spent_once(state, tmp_path):
    with (
        FakeService(tmp_path, state=state, service_name="one") as one,
        FakeService(tmp_path, state=state, service_name="two") as two,
    ):
        for service in (one, two):
            service.apply(model_file("acme/owl", "owl"))
        admins = [one.admin(), two.admin()]

        def change(number):
            if number % 4 < 2:
                return ok(admins[number % 2].post("/keys", json={"name": f"key-{number}"}))
            return ok(admins[number % 2].put(f"/aliases/alias-{number}", json={"models": "owl"}))

        with ThreadPoolExecutor(40) as threads:
            answers = list(threads.map(change, range(400)))
        for admin in admins:
            eventually(lambda: len(ok(admin.get("/keys"))["data"]) == 200, WITHIN_S)  # noqa: B023
            eventually(lambda: len(ok(admin.get("/aliases"))["data"]) == 200, WITHIN_S)  # noqa: B023
        assert len(ok(admins[0].get("/audit", params={"limit": 1000}))["data"]) == 402

        api = two.api("alias-2", answers[0]["key"])
        api.complete("owl")
        ok(admins[0].delete("/keys/key-0"))
        eventually(lambda: api.http.get("/v1/models").status_code == 401, WITHIN_S)

        key = new_key(one, "budgeted", tokens_per_month=8)
        one.api("owl", key).complete([11, 12], **GREEDY)
        eventually(
            lambda: two.api(key=key).http.get("/v1/usage").json().get("tokens_this_month") == 8, WITHIN_S
        )
        two.api("owl", key).complete("owl", 429)


def test_each_name_has_its_own_list_and_services_of_one_name_follow_it(tmp_path):
    with (
        FakeService(tmp_path) as one,
        FakeService(tmp_path) as twin,
        FakeService(tmp_path, service_name="other") as other,
    ):
        other.apply(model_file("acme/lark", "lark"))
        one.apply(model_file("acme/owl", "owl"), model_file("acme/wren", "wren"))
        eventually(lambda: sorted(twin.status()["models"]) == ["owl", "wren"], WITHIN_S)
        twin.apply(model_file("acme/other", "owl"), flags=["--prune"])
        eventually(
            lambda: [each["checkpoint"] for each in one.status()["models"].values()] == ["acme/other"],
            WITHIN_S,
        )
        assert list(other.status()["models"]) == ["lark"]

        new_key(one, "first")  # The other's uploads are in the same state.
        eventually(lambda: other.api().http.get("/v1/files").status_code == 401, WITHIN_S)

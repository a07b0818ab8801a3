"""What routers allow while the coordinator is away."""

import asyncio
from contextlib import suppress
from types import SimpleNamespace

import pytest

from aviary.config.service import ApiKey, Team
from aviary.deployers.ray.router import coordinator_client
from aviary.deployers.ray.router.coordinator_client import CoordinatorAway, CoordinatorClient
from aviary.deployers.ray.router.stand_in import StandInAccounts
from aviary.deployers.ray.table import RoutingTable
from aviary.errors import BudgetSpent
from aviary.service.accounts.budgets import Claim
from aviary.service.accounts.usage import Spend, Usage, User

TEAM = Team(name="owls", tokens_per_month=1000)
KEYS = [ApiKey(digest=bytes([number]), team="owls").in_team(TEAM) for number in range(3)]
CLAIM = Claim("a", Spend(), Spend(10), Spend(300), Spend())


def spend_all(accounts):
    """Return the tokens that the team's keys get, in turn, before one is refused."""
    for number in range(1000):
        try:
            accounts.admit(key := KEYS[number % len(KEYS)])
            accounts.reserve(key, CLAIM)
        except CoordinatorAway:
            return 10 * number
        accounts.record_usage(User.of(key, "tiny"), Usage(1, 10), CLAIM.id)
    return None


def test_routers_together_spend_what_a_team_had_left_and_no_more():
    table = RoutingTable(spent={TEAM.account: Spend(400)}, routers=3)
    routers = [StandInAccounts(table) for _ in range(3)]
    assert routers[0].reserve(KEYS[0], CLAIM).ceiling.tokens == 600, "a share must not shorten an answer"
    assert list(map(spend_all, routers)) == [200, 200, 200]
    table.spent = {TEAM.account: Spend(940)}  # The coordinator is back, and has counted.
    assert spend_all(routers[0]) == 20
    table.spent = {TEAM.account: Spend(1000)}
    with pytest.raises(BudgetSpent):
        routers[1].admit(KEYS[0])


def test_a_budget_that_is_not_known_is_not_spent():
    assert spend_all(StandInAccounts(RoutingTable())) == 0


def test_only_the_first_call_waits_for_a_silent_coordinator(monkeypatch):
    async def check():
        uplink, calls = SimpleNamespace(coordinator=object(), lost=asyncio.Future()), []

        def call(_):
            calls.append(asyncio.Future())
            return calls[-1]

        client = CoordinatorClient(uplink)
        for _ in range(3):
            with suppress(CoordinatorAway):
                await client.ask_quickly(call)
        assert len(calls) == 1 and not client.is_responsive
        command = asyncio.create_task(client.ask(call))
        await asyncio.sleep(0)
        uplink.lost.set_result(None)
        with pytest.raises(CoordinatorAway):
            await command
        assert client.is_responsive

    monkeypatch.setattr(coordinator_client, "_QUICK_S", 0.01)
    asyncio.run(check())

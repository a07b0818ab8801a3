"""Monthly budgets. A running request reserves tokens first, so concurrent ones cannot overspend."""

import time
from collections import defaultdict
from collections.abc import Callable, Iterator
from typing import NamedTuple

from aviary.config.service import ApiKey, Quota, Team
from aviary.errors import BudgetHeld, BudgetSpent
from aviary.service.accounts.usage import Spend, to_cost_units

UNLIMITED = 2**100
_RESERVATION_LASTS_S = 600  # A reservation expires in case its router dies. A running request renews it.


class Claim(NamedTuple):
    """A request for a larger reservation. Each amount is a total since the request began."""

    id: str
    used: Spend
    needed: Spend  # With less than this, the request cannot go on.
    wanted: Spend
    grace: Spend  # How far beyond a budget it may go.
    # True if the request cannot ask again, so it waits for all that it wants, or all that is left.
    is_whole: bool = False


class Grant(NamedTuple):
    reserved: Spend
    ceiling: Spend  # The most that the request could get, if no other used any more.


class _Reservation(NamedTuple):
    used: Spend
    reserved: Spend
    until: float


def budget_of(quota: Quota) -> Spend:
    """Return a quota's monthly limits on tokens and cost, with UNLIMITED for one that is not set."""
    cost = to_cost_units(quota.cost_per_month) if quota.cost_per_month else UNLIMITED
    return Spend(quota.tokens_per_month or UNLIMITED, cost)


def least(*amounts: Spend) -> Spend:
    """Return the minimum tokens and the minimum cost among the amounts, each taken separately."""
    return Spend(*map(min, zip(*amounts, strict=True)))


class Budgets:
    def __init__(self, left_of: Callable[[str, Quota], Spend]) -> None:
        """Start with no reservations.

        `left_of` returns what is left of an account's budget, or raises if that is not known.
        """
        self._left_of = left_of
        # By account, and then by claim id.
        self._reservations: defaultdict[str, dict[str, _Reservation]] = defaultdict(dict)
        self._accounts: dict[str, list[str]] = {}  # The accounts that each claim id reserves from.

    def check(self, key: ApiKey) -> None:
        """Raise BudgetSpent if the key or its team has used up a monthly budget. Reservations are ignored."""
        for _, quota, left in self._budgets(key):
            if min(left) <= 0:
                raise _spent(quota, is_tokens=left.tokens <= 0)

    def reserve(self, key: ApiKey, claim: Claim) -> Grant:
        """Reserve up to `claim.wanted` tokens and cost from a key's and its team's monthly budgets.

        This replaces the request's earlier reservation. Return the amount reserved, and the most that it
        could still get. Raise BudgetSpent if less than `claim.needed` is left, or BudgetHeld, which is worth
        a retry, if other requests have only reserved it.
        """
        now, free, ceiling = time.monotonic(), claim.wanted, Spend(UNLIMITED, UNLIMITED)
        self.release(claim.id)
        accounts = self._accounts[claim.id] = []
        for account, quota, left in self._budgets(key):
            accounts.append(account)
            unused = unreserved = left.plus(claim.grace)
            for other in self._reservations[account].values():
                if other.until > now:
                    unused, unreserved = unused.plus(other.used, -1), unreserved.plus(other.reserved, -1)
            self._reservations[account][claim.id] = _Reservation(
                claim.used, claim.used, now + _RESERVATION_LASTS_S
            )
            if not claim.needed.is_within(unused):
                raise _spent(quota, is_tokens=claim.needed.tokens > unused.tokens)
            free, ceiling = least(free, unreserved), least(ceiling, unused)
        needed = least(claim.wanted, ceiling) if claim.is_whole else claim.needed
        if not needed.is_within(free):
            raise BudgetHeld(
                "Running requests hold the rest of this key's budget. Try again when they have ended.",
                headers={"retry-after": "1"},
            )
        for account in accounts:
            self._reservations[account][claim.id] = _Reservation(claim.used, free, now + _RESERVATION_LASTS_S)
        return Grant(free, ceiling)

    def release(self, claim_id: str) -> None:
        """Release a reservation. Its request's usage must already be in the ledger."""
        for account in self._accounts.pop(claim_id, ()):
            del self._reservations[account][claim_id]

    def _budgets(self, key: ApiKey) -> Iterator[tuple[str, Quota, Spend]]:
        """Yield the account id, limits and remaining budget of the key and its team, if they have budgets."""
        for account, quota in key.quotas.items():
            if quota.has_budget:
                yield account, quota, self._left_of(account, quota)


def _spent(quota: Quota, *, is_tokens: bool) -> BudgetSpent:
    """Return the error for a used-up budget of tokens or, unless `is_tokens`, of cost."""
    holder = "This key's team" if isinstance(quota, Team) else "This key"
    amount = f"{quota.tokens_per_month:,} tokens" if is_tokens else f"budget of {quota.cost_per_month}"
    return BudgetSpent(
        f"{holder} has used its {amount} for the month, which ends in UTC.",
        headers={"x-should-retry": "false"},
    )

"""Enforces rate limits and budgets inside a router while the coordinator is unreachable."""

import time

from aviary.config.service import ApiKey, Quota
from aviary.deployers.ray.router.coordinator_client import CoordinatorAway
from aviary.deployers.ray.table import RoutingTable
from aviary.errors import BudgetHeld, BudgetSpent
from aviary.service.accounts.budgets import Budgets, Claim, Grant, budget_of
from aviary.service.accounts.rate_limits import RateLimiter
from aviary.service.accounts.usage import Spend, Usage, User


class StandInAccounts:
    """A router's local copy of the accounts, used while the coordinator is down.

    Each router may spend an equal share of what a budget had left, so together they cannot exceed it.
    """

    def __init__(self, table: RoutingTable) -> None:
        """Enforce limits from the spending totals that the routing `table` carries."""
        self.rate_limiter = RateLimiter()  # It follows the coordinator's verdicts.
        self._table = table
        # By account: the table's count, and what this router has spent since that last changed.
        self._uncounted: dict[str, tuple[Spend, Spend]] = {}
        self._whole = Budgets(lambda account, quota: self._left(account, quota, parts=1))
        self._share = Budgets(lambda account, quota: self._left(account, quota, parts=table.routers))

    def admit(self, key: ApiKey) -> dict[str, str]:
        """Check a key's budgets and rate limits locally, and return the rate limit headers."""
        self._whole.check(key)
        return self.rate_limiter.admit(key, time.monotonic())

    def reserve(self, key: ApiKey, claim: Claim) -> Grant:
        """Reserve from this router's equal share of a key's budgets, while the coordinator is unreachable.

        Raise BudgetSpent if a whole budget is used up, or CoordinatorAway if only this router's share is.
        """
        # The ceiling limits an answer's length, and a share must not make an answer silently short.
        ceiling = self._whole.reserve(key, claim).ceiling
        try:
            return Grant(self._share.reserve(key, claim).reserved, ceiling)
        except BudgetHeld:
            raise
        except BudgetSpent:
            raise CoordinatorAway from None

    def record_usage(self, user: User, usage: Usage, claim_id: str) -> None:
        """Add a request's usage to this router's local budget spending, and release its reservation."""
        for account in self._table.spent.keys() & user.accounts:
            own = self._spent_here(account).plus(usage.spend)
            self._uncounted[account] = self._table.spent[account], own
        self._whole.release(claim_id)
        self._share.release(claim_id)

    def _spent_here(self, account: str) -> Spend:
        """Return what this router has spent for an account since the table's total last changed."""
        counted, own = self._uncounted.get(account, (None, Spend()))
        return own if counted == self._table.spent[account] else Spend()

    def _left(self, account: str, quota: Quota, *, parts: int) -> Spend:
        """Return one of `parts` equal shares of what a budget had left, less what was spent here since.

        Raise CoordinatorAway if the routing table has no total for the account.
        """
        if account not in self._table.spent:
            raise CoordinatorAway
        left = budget_of(quota).plus(self._table.spent[account], -1)
        return Spend(*(amount // parts for amount in left)).plus(self._spent_here(account), -1)

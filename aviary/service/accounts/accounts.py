"""A service's keys, teams, rate limits, budgets and usage, together."""

import time
from collections.abc import Callable
from typing import Any

from aviary.config.service import ApiKey, Quota
from aviary.errors import Unavailable
from aviary.service.accounts.budgets import Budgets, budget_of
from aviary.service.accounts.keys import Keys, describe_key, is_revoked
from aviary.service.accounts.ledger import Ledger
from aviary.service.accounts.rate_limits import RateLimiter
from aviary.service.accounts.usage import COST_UNITS, Spend
from aviary.service.audit import AuditLog
from aviary.storage.store import Store


class Accounts:
    def __init__(self, store: Store, audit: AuditLog, on_change: Callable[[], None]) -> None:
        """Create the accounts over `store`. `on_change` runs whenever the active keys change."""
        self.keys, self.ledger = Keys(store, audit, on_change), Ledger(store)
        self.budgets, self.rate_limiter = Budgets(self._left_of), RateLimiter()

    def admit(self, key: ApiKey) -> dict[str, str]:
        """Count a request against a key's rate limits, and return the x-ratelimit headers.

        Raise BudgetSpent if a monthly budget is used up, or RateLimited if a rate limit is.
        """
        self.budgets.check(key)
        return self.rate_limiter.admit(key, time.monotonic())

    def list_keys(self) -> list[dict[str, Any]]:
        """Describe every API key as JSON: its status, where it is defined, and its spending this month."""
        return [
            {"created": None, "revoked": None}
            | describe_key(key)
            | {"state": _state_of(key), "source": source}
            | self.describe_spent(key.tenant)
            for key, source in self.keys.listed()
        ]

    def list_teams(self) -> list[dict[str, Any]]:
        """Describe every team as JSON: its keys, where it is defined, and its spending this month."""
        return [
            team.model_dump(mode="json")
            | {"keys": [key.label for key in self.keys.active if key.team == name], "source": source}
            | self.describe_spent(team.account)
            for name, (team, source) in sorted(self.keys.teams().items())
        ]

    def describe_spent(self, account: str) -> dict[str, Any]:
        """Return an account's tokens and cost for this month, as JSON fields."""
        spent = self.ledger.spent(account)
        return {"tokens_this_month": spent.tokens, "cost_this_month": spent.cost / COST_UNITS}

    def spent_of_budgets(self) -> dict[str, Spend]:
        """Return this month's spending of each account that has a budget, or {} if spending is unknown."""
        keys = self.keys.active if self.ledger.is_spent_known else ()
        budgeted = {account for key in keys for account, quota in key.quotas.items() if quota.has_budget}
        return {account: self.ledger.spent(account) for account in budgeted}

    def _left_of(self, account: str, quota: Quota) -> Spend:
        """Return what is left of an account's monthly budget. Raise Unavailable if that is not known."""
        if not self.ledger.is_spent_known:
            raise Unavailable("The service cannot read what this key has spent. Its status has the cause.")
        return budget_of(quota).plus(self.ledger.spent(account), -1)


def _state_of(key: ApiKey) -> str:
    """Return "revoked", "expired" or "active"."""
    return "revoked" if is_revoked(key) else "expired" if key.has_expired else "active"

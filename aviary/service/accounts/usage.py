"""Usage records: a request's tokens and cost, and what they take from a budget."""

from collections.abc import Iterable
from datetime import UTC, datetime
from decimal import Decimal
from typing import NamedTuple

from aviary.config.schema import Price
from aviary.config.service import ApiKey

TOKENS_PER_AUDIO_SECOND = 10  # In budgets, rate limits and prices.
# Costs are whole numbers of this fraction of the currency, so that sums are exact. A price has at most six
# decimals, and is for a million tokens.
COST_UNITS = 10**12


class User(NamedTuple):
    """The key of a usage row: who used which model. Without API keys, only `model` is set."""

    tenant: str
    key: str
    team: str
    model: str

    @classmethod
    def of(cls, key: ApiKey | None, model: str) -> "User":
        """Return the usage row's key (API key, team and model) for a request. `key` is None if anonymous."""
        return cls(key.tenant, key.label, key.team or "", model) if key else cls("", "", "", model)

    @property
    def accounts(self) -> list[str]:
        """The ids of the budget accounts that are charged: the API key's, and its team's if it has one."""
        return [self.tenant, f"team:{self.team}"] if self.team else [self.tenant]


class Spend(NamedTuple):
    """An amount in both units of a budget: tokens and cost."""

    tokens: int = 0
    cost: int = 0

    def plus(self, other: "Spend", times: int = 1) -> "Spend":
        """Return this amount plus `times` the other. Use -1 to subtract."""
        return Spend(self.tokens + times * other.tokens, self.cost + times * other.cost)

    def is_within(self, other: "Spend") -> bool:
        """Return whether neither the tokens nor the cost exceed `other`'s."""
        return self.tokens <= other.tokens and self.cost <= other.cost


class Usage(NamedTuple):
    requests: int = 0
    prompt_tokens: int = 0
    cached_tokens: int = 0
    completion_tokens: int = 0
    audio_seconds: int = 0
    cost: int = 0

    @property
    def input_tokens(self) -> int:
        """The prompt's tokens, plus the token equivalent of any audio."""
        return self.prompt_tokens + TOKENS_PER_AUDIO_SECOND * self.audio_seconds

    @property
    def spend(self) -> Spend:
        """The total tokens, input and output, and the cost that this usage takes from a budget."""
        return Spend(self.input_tokens + self.completion_tokens, self.cost)

    def plus(self, other: Iterable[int]) -> "Usage":
        return Usage(*map(sum, zip(self, other, strict=True)))

    def priced(self, price: Price | None, cache_written: int = 0) -> "Usage":
        """Return the usage with its cost at `price`, or unchanged without one.

        `cache_written` counts the prompt tokens that an upstream wrote to its cache, which have their own
        price.
        """
        if not price:
            return self
        tokens_and_prices = (
            (self.input_tokens - self.cached_tokens - cache_written, price.input),
            (self.cached_tokens, price.input if price.cached_input is None else price.cached_input),
            (cache_written, price.input if price.cache_write is None else price.cache_write),
            (self.completion_tokens, price.output),
        )
        per_million = sum(tokens * to_cost_units(rate) for tokens, rate in tokens_and_prices if tokens)
        return self._replace(cost=per_million // 10**6)


def to_cost_units(money: Decimal) -> int:
    """Convert an amount of currency to an integer number of 10**-12 parts, in which costs sum exactly."""
    return int(money * COST_UNITS)


def today() -> str:
    """Return today's date in UTC, as YYYY-MM-DD."""
    return datetime.now(UTC).date().isoformat()

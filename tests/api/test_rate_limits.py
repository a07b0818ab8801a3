import pytest

from aviary.config.service import ApiKey
from aviary.errors import RateLimited
from aviary.service.accounts.rate_limits import RateLimiter


def test_requests_refill_over_a_minute():
    limiter, key = RateLimiter(), ApiKey(digest=b"a", requests_per_minute=2)
    assert [limiter.admit(key, 0)["x-ratelimit-remaining-requests"] for _ in range(2)] == ["1", "0"]
    with pytest.raises(RateLimited) as refusal:
        limiter.admit(key, 10)
    assert refusal.value.headers["retry-after"] in ("20", "21")
    assert limiter.admit(key, 31)["x-ratelimit-remaining-requests"] == "0"


def test_a_long_answer_leaves_a_debt_that_only_its_key_pays():
    limiter = RateLimiter()
    spender, other = (ApiKey(digest=digest, tokens_per_minute=60) for digest in (b"a", b"b"))
    limiter.charge(spender, 120, 0)
    with pytest.raises(RateLimited, match="60 tokens"):
        limiter.admit(spender, 60)
    assert limiter.admit(other, 60)["x-ratelimit-remaining-tokens"] == "60"
    assert limiter.admit(spender, 62)["x-ratelimit-remaining-tokens"] == "2"

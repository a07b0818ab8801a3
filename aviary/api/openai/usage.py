"""GET /v1/usage, which shows a key its own usage."""

from datetime import date, timedelta
from typing import Annotated

import msgspec
from fastapi import Query, Response

from aviary.api.routing import CurrentCall, new_router
from aviary.config.base import Section
from aviary.config.service import Quota
from aviary.errors import Forbidden
from aviary.service.accounts.usage import today
from aviary.service.accounts.usage_index import UsageFilter
from aviary.service.control import ReadSpent, ReadUsage

router = new_router()


class UsageQuery(Section):
    """Both days are in UTC, and included. By default they span this month."""

    since: date | None = None
    until: date | None = None
    key: str | None = None
    model: str | None = None

    def as_filter(self) -> UsageFilter:
        """Convert the query to a usage filter, by default from the first of this month until today."""
        days = {"since": str(self.since or f"{today()[:7]}-01"), "until": str(self.until or today())}
        return UsageFilter(**self.model_dump() | days)


def usage_response(rows: str, **fields: object) -> Response:
    """Return a JSON response with the already encoded usage `rows` as `data`, beside `fields`."""
    body = msgspec.json.encode({"data": msgspec.Raw(rows)} | fields)
    return Response(body, headers={"cache-control": "no-store"}, media_type="application/json")


@router.get("/v1/usage")
async def own_usage(call: CurrentCall, query: Annotated[UsageQuery, Query()]) -> Response:
    """Return the key's rows by day and model, and how its budgets and its team's stand."""
    key = call.key
    if query.key is not None and query.key != (key.label if key else ""):
        raise Forbidden("A key sees only its own usage. /admin/v1/usage has everyone's.", param="key")
    tenant, quotas = (key.tenant, key.quotas) if key else ("", {"": Quota()})
    rows = await call.backend.control(ReadUsage(query.as_filter()._replace(key=None, key_id=tenant)))
    spent = await call.backend.control(ReadSpent(tuple(quotas)))
    own, *team = (
        quota.model_dump(mode="json", include={"name", "tokens_per_month", "cost_per_month"}) | used
        for quota, used in zip(quotas.values(), spent, strict=True)
    )
    next_month = (date.fromisoformat(today()).replace(day=1) + timedelta(days=31)).replace(day=1)
    standing = {
        "team": next(iter(team), None),
        "resets": f"{next_month}T00:00:00+00:00",
        "expires": key and key.expires,
    }
    return usage_response(rows, object="list", **own, **standing)

"""OpenAI's lists, with their cursors."""

from collections.abc import Callable
from contextlib import suppress

from aviary.api.wire.encoding import Json
from aviary.errors import NotFound


def page(
    ids: list[str],
    describe: Callable[[str], Json | None],
    *,
    after: str | None,
    limit: int,
    newest_first: bool,
) -> Json:
    """`ids` are oldest first. The cursor need not exist any more: clients delete as they list."""
    if after:
        ids = [name for name in ids if (name < after if newest_first else name > after)]
    found: list[Json] = []
    for name in reversed(ids) if newest_first else ids:
        with suppress(NotFound):
            found += filter(None, [describe(name)])
        if len(found) > limit:
            break
    data = found[:limit]
    ends = {"first_id": data[0]["id"] if data else None, "last_id": data[-1]["id"] if data else None}
    return {"object": "list", "data": data, **ends, "has_more": len(found) > limit}

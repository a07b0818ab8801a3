"""OpenAI's lists, with their cursors."""

from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from itertools import islice

from aviary.api.batches.index import Index, Order
from aviary.api.batches.records import DataDamaged
from aviary.api.call import Call
from aviary.api.notices import note_warnings
from aviary.api.wire.encoding import Json
from aviary.config.service import owner_of
from aviary.errors import InvalidRequest, NotFound

_READ_AT_ONCE = 256


def read_page(
    call: Call,
    index: Index,
    describe: Callable[[str, str], Json],
    *,
    after: str | None,
    limit: int,
    group: str | None = None,
    order: Order = "desc",
) -> Json:
    """Return OpenAI's list object with up to `limit` of the caller's files or batches after `after`.

    `describe(owner, id)` renders each, and `group` filters by file purpose. A damaged one is left out, with a
    warning header. The id `after` need not exist any more, since clients delete as they list.
    """
    if after and not index.records.is_id(after):
        raise InvalidRequest("after must be the last_id of the page before.", param="after")
    owner = owner_of(call.key)

    def read(name: str) -> Json | None:
        """Describe one record, or return None if it is gone or damaged."""
        try:
            return describe(owner, name)
        except DataDamaged as error:
            note_warnings(call.headers, [str(error)])
        except NotFound:
            pass
        return None

    ids, found = index.ids(owner, group, order, after, limit + 1), list[Json]()
    with ThreadPoolExecutor(index.records.store.CONCURRENCY) as pool:
        while names := list(islice(ids, min(limit + 1 - len(found), _READ_AT_ONCE))):
            found += filter(None, pool.map(read, names))
    data = found[:limit]
    ends = {"first_id": data[0]["id"] if data else "", "last_id": data[-1]["id"] if data else ""}
    return {"object": "list", "data": data, **ends, "has_more": len(found) > limit}

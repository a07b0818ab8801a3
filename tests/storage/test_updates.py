"""Writers that share a store lose none of each other's updates."""

from concurrent.futures import ThreadPoolExecutor

import pytest

from aviary.storage.stores import open_store
from tests.support.s3 import needs_s3


@pytest.fixture(params=["folder", pytest.param("bucket", marks=needs_s3)])
def location(request, tmp_path):
    return request.getfixturevalue("bucket_state") if request.param == "bucket" else str(tmp_path)


def test_concurrent_updates_all_count_and_each_changes_the_stamp(location):
    def add_up(_):
        store = open_store(location)
        for _ in range(25):
            store.update("sums/total", lambda content: b"%d" % (int(content or 0) + 1))

    with ThreadPoolExecutor(4) as threads:
        list(threads.map(add_up, range(4)))
    store = open_store(location)
    assert store.read("sums/total") == b"100"

    store.write("sums/other", b"")
    before = store.stamps("sums", "to")
    store.update("sums/total", lambda _: b"101")
    assert list(before) == ["total"] and store.stamps("sums", "to") != before

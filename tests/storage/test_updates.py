"""A store, in a folder and in a bucket: updates that several writers share, and pages of names."""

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


def test_a_walk_gives_a_page_of_a_tree(location):
    store, names = open_store(location), [f"{a}/{b}/{c}" for a in "159" for b in "28" for c in "37"]
    for name in names:
        store.write(f"tree/{name}", b"")
    for name in names[4:8]:
        store.delete(f"tree/{name}")
    del names[4:8]
    assert store.walk("tree") == names and store.walk("none") == []
    for after in ("0/0/0", "1/2/3", "1/5/5", "1/8/7", "4/0/0", "5/2/3", "9/8/3", "9/9/9"):
        assert store.walk("tree", after=after, limit=3) == [name for name in names if name > after][:3]

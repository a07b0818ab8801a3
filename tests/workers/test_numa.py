import os

import pytest

from aviary import machine


@pytest.mark.parametrize(
    ("allowed", "workers", "wanted"),
    [
        (range(8), 2, [{0, 1, 4, 5}, {2, 3, 6, 7}]),
        (range(4), 4, [{0, 1}, {0, 1}, {2, 3}, {2, 3}]),
        (range(8), 1, []),
        (range(8), 3, []),
        (range(2), 2, []),
        (range(3), 2, []),
    ],
)
def test_workers_keep_to_one_node_each_where_they_divide_evenly(
    tmp_path, monkeypatch, allowed, workers, wanted
):
    for cpu in range(8):
        (tmp_path / f"node{cpu // 2 % 2}" / f"cpu{cpu}").mkdir(parents=True)
    given = []
    monkeypatch.setattr(machine, "_NODES", tmp_path)
    monkeypatch.setattr(os, "sched_getaffinity", lambda _: set(allowed))
    monkeypatch.setattr(os, "sched_setaffinity", lambda _, cpus: given.append(cpus))
    for place in range(workers):
        machine.pin_to_numa_node(place, workers)
    assert given == wanted

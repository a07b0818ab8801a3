"""Three CPU ranks on one machine add up rows through shared memory, and as gloo would."""

import os
import subprocess
import sys
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import psutil
import pytest
import torch

from aviary.modeling import shared_memory
from aviary.modeling.group import RankGroup
from aviary.modeling.sharding import Place
from tests.support.paths import ROOT

pytestmark = pytest.mark.skipif(sys.platform != "linux", reason="Only Linux shares the memory.")

RANKS, COLUMNS = 3, 1024
FULL_SLOT = shared_memory.SLOT_BYTES // (4 * COLUMNS)
ROW_COUNTS = [1, 7, FULL_SLOT, FULL_SLOT + 1, *[2] * 300]


def rows_of(rank, step):
    """Return rows with padding between them, as the kernels' buffers have."""
    generator = torch.Generator().manual_seed(step * RANKS + rank)
    return torch.randn(ROW_COUNTS[step], COLUMNS + 16, generator=generator)[:, :COLUMNS]


def add_up_on_this_rank(folder, rank):
    group = RankGroup(Place(rank, RANKS), torch.distributed.FileStore(str(folder / "store"), RANKS))
    assert group.shares_memory
    for step in range(len(ROW_COUNTS)):
        if step % 50 == rank:
            time.sleep(0.02)  # The others stop spinning, and sleep.
        group.total(rows := rows_of(rank, step))
        assert torch.equal(rows, rows_of(0, step) + rows_of(1, step) + rows_of(2, step)), step
    group.minimum(0)  # All have finished before the first leaves.
    if rank > 0:
        with pytest.raises(ConnectionError):
            group.total(rows)


def test_sums_keep_their_order_at_any_size_and_a_rank_s_end_is_noticed(tmp_path):
    env = os.environ | {"GLOO_SOCKET_IFNAME": "lo", "OMP_NUM_THREADS": "1"}
    command = [sys.executable, "-m", "tests.engine.test_shared_memory", str(tmp_path)]
    ranks = [subprocess.Popen([*command, str(rank)], cwd=ROOT, env=env) for rank in range(RANKS)]
    try:
        assert [rank.wait(300) for rank in ranks] == [0] * RANKS
    finally:
        for rank in ranks:
            rank.kill()


def test_if_one_rank_is_on_another_machine_none_shares_memory_or_keeps_a_file(tmp_path):
    barrier, given = threading.Barrier(RANKS), [None] * RANKS
    (tmp_path / "link").symlink_to(tmp_path / "another program's file")
    (tmp_path / "link").write_bytes(bytes(2 * RANKS * shared_memory.SLOT_BYTES))

    def join(column):
        def all_gather(value):
            given[column] = value
            barrier.wait(60)
            values = list(given)
            barrier.wait(60)
            if column == 2 and isinstance(value, tuple):  # Here, the first rank's path is someone else's.
                values[0] = (values[0][0]._replace(path=tmp_path / "link"), values[0][1])
            return values

        return shared_memory.join(column, RANKS, all_gather)

    with ThreadPoolExecutor(RANKS) as pool:
        assert list(pool.map(join, range(RANKS))) == [None] * RANKS
    assert not [each.path for each in psutil.Process().memory_maps() if "memfd:aviary" in each.path]
    assert not [link for link in Path("/proc/self/fd").iterdir() if "memfd:aviary" in str(link.resolve())]


if __name__ == "__main__":
    add_up_on_this_rank(Path(sys.argv[1]), int(sys.argv[2]))

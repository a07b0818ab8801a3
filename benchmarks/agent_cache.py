"""Tokens that recorded conversations compute twice in a cache with too little room. The runner is a fake.

python benchmarks/agent_cache.py TRACE_FOLDER
"""

import argparse
import statistics
from pathlib import Path

from aviary.bench.traces import read_traces
from tests.support.replay import fewest_recomputed, replay, working_set


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("traces", type=Path, nargs="+", help="with hashes of blocks")
    parser.add_argument("--scale", type=int, default=4, help="recorded tokens for each of the engine's")
    parser.add_argument("--spread-s", type=float, nargs="+", default=[0], help="within which all begin")
    parser.add_argument("--slowness", type=float, nargs="+", default=[1], help="of the runner")
    args = parser.parse_args()
    conversations, scale = read_traces(args.traces), args.scale
    for spread_s in args.spread_s:
        for slowness in args.slowness:
            settings = {"scale": scale, "spread_s": spread_s, "slowness": slowness}
            whole = working_set(replay(conversations, 10**9, knows_calls=False, **settings).order, scale)
            print(f"Starts within {spread_s:g} s, slowness {slowness:g}: a working set of {whole:,} tokens.")
            for part in (2, 4):
                plain, ours = (
                    replay(conversations, whole // part, knows_calls=on, **settings) for on in (False, True)
                )
                least = fewest_recomputed(plain.order, whole // part, scale)
                closed = (plain.recomputed - ours.recomputed) / (plain.recomputed - least)
                waits = (
                    f"{statistics.mean(each.waits_s):.1f} / {max(each.waits_s):.0f} s"
                    for each in (plain, ours)
                )
                print(
                    f"  1/{part}: by age alone {plain.recomputed:,}, ours {ours.recomputed:,}, "
                    f"Belady {least:,}: {closed:.0%} of the gap. "
                    f"Mean / longest wait for a first token: {' and '.join(waits)}."
                )


if __name__ == "__main__":
    main()

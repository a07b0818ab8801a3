"""Times every feature beside its best peer, and prints one Markdown table. Linux only.

docs/performance.md has the method, and says how to install the peers.
"""

import argparse
import signal
import sys
from contextlib import ExitStack
from functools import partial
from itertools import groupby
from pathlib import Path

from benchmarks.features import gaps, loading, quantizing
from benchmarks.features.catalog import FEATURES
from benchmarks.features.contenders import start_all
from benchmarks.features.contest import time_feature
from benchmarks.features.inputs import Inputs
from benchmarks.features.run_setup import Setup
from benchmarks.features.table import Table

OTHERS = {"gaps": gaps.measure, "loading": loading.measure, "quantize": quantizing.measure}


def read_options():
    names = [*(feature.name for feature in FEATURES), *OTHERS]
    parser = argparse.ArgumentParser("python -m benchmarks.features", description=__doc__)
    add = parser.add_argument
    add("--only", nargs="+", choices=names, default=names, metavar="FEATURE", help=", ".join(names))
    add("--peers", type=Path, default="build/peers", help="the folder that benchmarks/install-peers filled")
    add("--folder", type=Path, default="build/bench", help="where checkpoints, caches and logs are kept")
    add("--seconds", type=float, default=4, help="an input gets more rounds until it has taken this long")
    add("--recording", type=Path, help="English speech, in place of a synthesizer's")
    add("--quick", action="store_true", help="only check that each row runs, on a tiny input")
    return parser.parse_args()


def time_model(model, features, setup, inputs):
    """Start the model's contenders once, and yield the rows of all its features."""
    with ExitStack() as running:
        contenders = start_all(running, setup, model)
        for feature in features:
            yield from time_feature(feature, contenders, setup, inputs)


def main():
    options = read_options()
    signal.signal(signal.SIGTERM, signal.default_int_handler)  # Paused servers must not be left behind.
    setup = Setup(options.peers.absolute(), options.folder.absolute(), options.seconds, options.quick)
    setup.folder.mkdir(parents=True, exist_ok=True)
    inputs, table = Inputs(setup.folder, options.recording), Table()
    chosen = [feature for feature in FEATURES if feature.name in options.only]
    for model, group in groupby(chosen, lambda feature: feature.model):
        features = list(group)
        names = ", ".join(feature.name for feature in features)
        table.print_rows(names, partial(time_model, model, features, setup, inputs))
    for name in filter(options.only.__contains__, OTHERS):
        table.print_rows(name, partial(OTHERS[name], setup, inputs))
    sys.exit(table.has_failure)


if __name__ == "__main__":
    main()

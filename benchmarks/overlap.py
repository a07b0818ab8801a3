"""The host's work in a step, and how much of it a device hides. The runner is a fake that only waits.

python benchmarks/overlap.py HuggingFaceTB/SmolLM2-135M-Instruct
"""

import argparse
import pickle
import random
import socket
import statistics
import time

from aviary.config.loader import load_models
from aviary.engine.core.engine import GenerationEngine
from aviary.engine.core.scheduler import Scheduler
from aviary.engine.core.step import Step
from aviary.engine.inputs.tokenizer import ModelTokenizer
from aviary.engine.limits import Limits
from aviary.engine.plan import Sampled
from aviary.engine.request import Job, Sampling
from aviary.engine.runners.block_tables import BlockTables
from aviary.engine.trace import Trace
from aviary.modeling.cache_layout import CacheSpec
from aviary.weights.fetch import fetch
from aviary.workers.messages import Outputs

STEPS = 320


class WaitingRunner:
    """Does the host's part of `DecoderRunner`, and sends each plan down a socket as to another rank."""

    kernels, weight_bytes, cache_groups, shares_prefixes = "fake", 0, (CacheSpec(),), True

    def __init__(self, step_s, is_asynchronous):
        self.is_asynchronous, self.times, self.plan_bytes = is_asynchronous, {}, []
        self.step_s, self._tables, self._sockets = step_s, BlockTables(1), socket.socketpair()
        self._pass_ends = self._sample_ends = self._draws = 0

    def timed(self, name, function):
        def call(*arguments):
            began = time.perf_counter()
            result = function(*arguments)
            self.times.setdefault(name, []).append(time.perf_counter() - began)
            return result

        return call

    def start(self, plan):
        self._tables.update(plan.changes)
        self.timed("a rank's batch", self._tables.make_batch)(plan)
        self._wait(self._sample_ends)  # For the tokens that the plan's placeholders stand for.
        size = self.timed("send", lambda: self._sockets[0].send(pickle.dumps(plan)))()
        self._pass_ends = time.perf_counter() + self.step_s
        self.plan_bytes.append(len(self._sockets[1].recv(size)))

    def sample(self, plan):
        self._draws, self._sample_ends = len(plan.draws), self._pass_ends

    def read_slots(self, slots):
        raise TypeError("It keeps no blocks.")

    def finish(self):
        self._wait(self._sample_ends)
        return Sampled(list(range(1000, 1000 + self._draws)))

    @staticmethod
    def _wait(until):
        while time.perf_counter() < until:
            pass


def measure(vocabulary, args, is_asynchronous):
    runner, context = WaitingRunner(0, is_asynchronous), args.tokens + 2 * STEPS
    limits = Limits(
        context=context,
        max_input=context,
        kv_tokens=args.sequences * (context + 16),
        prefill_tokens=args.tokens,
        max_sequences=args.sequences,
    )
    engine = GenerationEngine(runner, vocabulary, limits, None, Trace(), ())
    for key in range(args.sequences):
        prompt = tuple(random.choices(range(1000), k=args.tokens))
        sampling = Sampling(max_tokens=2 * STEPS, ignore_eos=True, seed=key)
        engine.add(key, engine.prepare(Job(prompt=prompt, sampling=sampling)))
    while len(engine.step()) < args.sequences:
        pass
    runner.step_s, runner.times, runner.plan_bytes = args.step_ms / 1e3, {}, []
    schedule, plan = Scheduler.schedule, Step.plan
    Scheduler.schedule, Step.plan = runner.timed("schedule", schedule), runner.timed("build", plan)
    for _ in range(STEPS):
        runner.timed("whole step", lambda: pickle.dumps(Outputs(engine.step())))()
    Scheduler.schedule, Step.plan = schedule, plan
    medians = ", ".join(f"{name} {statistics.median(each) * 1e3:.3f}" for name, each in runner.times.items())
    mode = "a step ahead" if is_asynchronous else "in turns"
    print(f"{mode}, median ms: {medians}. A plan has {statistics.median(runner.plan_bytes):.0f} bytes.")


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("model", help="for its vocabulary")
    parser.add_argument("--sequences", type=int, default=256)
    parser.add_argument("--tokens", type=int, default=4096)
    parser.add_argument("--step-ms", type=float, default=5)
    args = parser.parse_args()
    [config] = load_models([args.model])
    vocabulary = ModelTokenizer(fetch(config.engine_config, weights=False)).vocabulary
    for is_asynchronous in (False, True):
        measure(vocabulary, args, is_asynchronous)


if __name__ == "__main__":
    main()

"""The CPU time and memory of a short turn on a long cached history. The runner is a fake that takes no time.

python benchmarks/turn_cost.py HuggingFaceTB/SmolLM2-135M-Instruct
"""

import argparse
import inspect
import json
import statistics
import time
import tracemalloc
from collections import defaultdict

from overlap import WaitingRunner
from tokenizers import Tokenizer

from aviary.api.openai.chat import ChatBody
from aviary.config.loader import load_models
from aviary.engine.core.engine import GenerationEngine
from aviary.engine.inputs.processor import InputProcessor
from aviary.engine.limits import Limits
from aviary.engine.spec_decode.lookup import LookupProposer
from aviary.engine.trace import Trace
from aviary.weights.fetch import fetch
from aviary.workers import wire
from aviary.workers.messages import Submit, fold, unfold

TURNS, MESSAGE_CHARACTERS = 9, 2000


class InstantRunner(WaitingRunner):
    def __init__(self):
        super().__init__(0, is_asynchronous=False)

    def start(self, plan):
        self._tables.update(plan.changes)
        self._tables.make_batch(plan)

    def progress(self):
        return 0


def history(tokenizer, tokens):
    """Return messages of Python source, with about so many tokens in all."""
    source, messages = inspect.getsource(argparse) + inspect.getsource(inspect), []
    while tokens > 500 or len(messages) % 2:
        start = len(messages) * 1237 % (len(source) - MESSAGE_CHARACTERS)
        text = source[start : start + MESSAGE_CHARACTERS]
        messages.append({"role": "assistant" if len(messages) % 2 else "user", "content": text})
        tokens -= len(tokenizer.encode(text)) + 8
    return messages


def take_turn(body, processor, engine):
    """Return the CPU seconds of each stage, and the prompt's tokens."""
    stamps = {"": time.process_time()}
    request = ChatBody.model_validate(json.loads(body)).read_request(None, None)
    stamps["parse"] = time.process_time()
    prepared = processor.prepare(request, engine.limits)
    stamps["render and tokenize"] = time.process_time()
    sent = wire.decode(wire.encode(Submit("", fold(dict(enumerate(prepared.jobs))))))
    stamps["send"] = time.process_time()
    engine.add(0, engine.prepare(unfold(sent.jobs)[0]))
    while engine.load().running or engine.load().queued:
        engine.step()
    stamps["engine"] = time.process_time()
    ends = list(stamps.values())
    stages = {name: end - start for name, start, end in zip(list(stamps)[1:], ends, ends[1:], strict=False)}
    return stages | {"whole": ends[-1] - ends[0]}, prepared.prompt_tokens


def measure(config, folder, tokens):
    processor, room = InputProcessor(config, folder), 2 * tokens
    limits = Limits(context=room, max_input=room, kv_tokens=room, prefill_tokens=4096, max_sequences=4)
    engine = GenerationEngine(
        InstantRunner(), processor.tokenizer.vocabulary, limits, LookupProposer(), Trace(), ()
    )
    messages, times = history(processor.tokenizer, tokens - 1000), defaultdict(list)
    backend = Tokenizer.from_str(processor.tokenizer.vocabulary.tokenizer_json)
    for turn in range(TURNS + 2):
        messages.append({"role": "user", "content": f"What does line {turn} do?"})
        body = json.dumps({"model": "m", "messages": messages, "max_tokens": 3})
        messages.append({"role": "assistant", "content": "It reads the arguments."})
        if turn > TURNS:
            tracemalloc.start()
        stages, count = take_turn(body, processor, engine)
        for name, seconds in stages.items() if 0 < turn <= TURNS else ():
            times[name].append(seconds)
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    for _ in range(3):
        began = time.process_time()
        backend.encode_batch_fast(["".join(message["content"] for message in messages)])
        times["tokenizing it once"].append(time.process_time() - began)
    medians = {name: statistics.median(each) for name, each in times.items()}
    listed = ", ".join(f"{name} {seconds * 1e3:.1f}" for name, seconds in medians.items())
    share = medians["whole"] / medians["tokenizing it once"]
    print(f"{count:,} tokens, median ms: {listed}. Share {share:.2f}. Peak {peak / 1e6:.1f} MB.")


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("model", help="for its tokenizer and chat template")
    parser.add_argument("--tokens", type=int, nargs="+", default=[10_000, 100_000, 1_000_000])
    args = parser.parse_args()
    [config] = load_models([args.model])
    for tokens in args.tokens:
        measure(config, fetch(config.engine_config, weights=False), tokens)


if __name__ == "__main__":
    main()

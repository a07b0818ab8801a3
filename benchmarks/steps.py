"""Time single forward passes of the bare decoder: decoding at several batch sizes, and prefill.

python benchmarks/steps.py HuggingFaceTB/SmolLM2-360M-Instruct
"""

import argparse
import statistics
import time

from aviary.config.loader import load_models
from aviary.engine.limits import resolve_dtype
from aviary.kernels.batch import BLOCK_TOKENS, Chunk, make_batch
from aviary.kernels.interface import BatchLimits
from aviary.kernels.select import select_kernels
from aviary.machine import usable_cores
from aviary.modeling.decoder import Decoder
from aviary.modeling.sharding import Place, plan_shard
from aviary.modeling.sizes import layer_parameters
from aviary.weights.fetch import fetch

# Sequences, new tokens each, and the tokens before them.
SHAPES = "1,1,100 2,1,100 4,1,100 8,1,100 16,1,100 8,1,800 1,1,800 1,1,8000 1,256,0 1,256,768"


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("model")
    parser.add_argument("--shapes", default=SHAPES)
    parser.add_argument("--seconds", type=float, default=1.0, help="for each shape")
    args = parser.parse_args()
    [config] = load_models([args.model])
    kernels = select_kernels(resolve_dtype(config), usable_cores())
    decoder = Decoder(
        fetch(config.engine_config, weights=True), kernels, config.engine_config.model_init_kwargs
    )
    decoder.allocate(1024, BatchLimits(1024, 1024, 8192))
    spec = decoder.spec
    head = spec.vocab_size * spec.hidden_size
    body = layer_parameters(spec, plan_shard(spec, Place()))
    print(f"{kernels.name}: sequences, tokens, context, ms, GB/s of weights, GFLOP/s, ms in attention")
    for shape in args.shapes.split():
        sequences, tokens, before = map(int, shape.split(","))
        width = (before + tokens) // BLOCK_TOKENS + 1
        tables = [range(index * width, (index + 1) * width) for index in range(sequences)]
        for table in tables:  # Untouched blocks would all be one page of zeros, always in the cache.
            decoder.forward(make_batch([Chunk([1], 0, table[at : at + 1], 0) for at in range(width)]))
        batch = make_batch([Chunk(range(100, 100 + tokens), before, table, 1) for table in tables])
        times = []
        while len(times) < 3 or sum(times) < args.seconds:
            start = time.perf_counter()
            decoder.forward(batch)
            times.append(time.perf_counter() - start)
        seconds = statistics.median(times)
        flops = 2 * sequences * (tokens * body + head)
        print(
            f"{sequences:3} {tokens:4} {before:5} {seconds * 1e3:8.1f} "
            f"{kernels.weight_bytes / seconds / 1e9:6.1f} {flops / seconds / 1e9:6.0f} "
            f"{decoder.timings().get('attention', 0) * 1e3:7.1f}"
        )


if __name__ == "__main__":
    main()

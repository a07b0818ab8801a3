"""Perplexity of a text at each precision, against bfloat16.

python benchmarks/perplexity.py HuggingFaceTB/SmolLM2-360M-Instruct book.txt
"""

import argparse
import math
from pathlib import Path

import torch

from aviary.config.loader import load_models
from aviary.config.schema import ModelInit
from aviary.engine.inputs.tokenizer import ModelTokenizer
from aviary.kernels.batch import BLOCK_TOKENS, Chunk, make_batch
from aviary.kernels.interface import BatchLimits
from aviary.kernels.select import select_kernels
from aviary.machine import usable_cores
from aviary.modeling.decoder import Decoder
from aviary.weights.fetch import fetch

WINDOW = 512
PRECISIONS = {
    "bfloat16": ModelInit(),
    "int8": ModelInit(quantize="int8"),
    "int8-cache": ModelInit(kv_cache_dtype="int8"),
    "int4": ModelInit(quantize="int4"),
}


def perplexity(folder, init, windows):
    decoder = Decoder(folder, select_kernels("bfloat16", usable_cores()), init)
    blocks = range(WINDOW // BLOCK_TOKENS)
    decoder.allocate(len(blocks), BatchLimits(WINDOW, WINDOW, WINDOW))
    losses = []
    for window in windows:
        logits = decoder.forward(make_batch([Chunk(window[:-1], 0, blocks, WINDOW - 1)]))
        losses.append(float(torch.nn.functional.cross_entropy(logits, torch.tensor(window[1:]))))
    return math.exp(sum(losses) / len(losses))


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("model")
    parser.add_argument("text", type=Path)
    parser.add_argument("--windows", type=int, default=16, help=f"of {WINDOW} tokens, spread over the text")
    parser.add_argument("--precisions", nargs="+", default=list(PRECISIONS), choices=PRECISIONS)
    args = parser.parse_args()
    [config] = load_models([args.model])
    folder = fetch(config.engine_config, weights=True)
    tokens = ModelTokenizer(folder).encode(args.text.read_text())
    starts = [(len(tokens) - WINDOW) * (index + 1) // (args.windows + 1) for index in range(args.windows)]
    first = None
    for name in args.precisions:
        value = perplexity(folder, PRECISIONS[name], [tokens[start : start + WINDOW] for start in starts])
        first = first or value
        print(f"{name:11} {value:7.3f} {value / first - 1:+7.2%}", flush=True)


if __name__ == "__main__":
    main()

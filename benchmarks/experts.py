"""Whether a step of one sequence reads only its own experts: Qwen3.5-35B-A3B's layers, with fewer of them.

python benchmarks/experts.py FOLDER   # It makes a checkpoint of 2 GB there, if there is none.
"""

import random
import statistics
import sys
import time
from pathlib import Path

import torch

from aviary.kernels.batch import Chunk, make_batch
from aviary.kernels.interface import BatchLimits
from aviary.kernels.select import select_kernels
from aviary.machine import usable_cores
from aviary.modeling.decoder import Decoder

LAYERS, EXPERTS, CHOSEN, VOCAB, HIDDEN, SIZE = 4, 64, 8, 8192, 2048, 512


def make(folder):
    from transformers import AutoConfig, AutoModelForCausalLM

    config = AutoConfig.for_model(
        "qwen3_5_moe_text", num_hidden_layers=LAYERS, num_experts=EXPERTS, vocab_size=VOCAB
    )
    torch.manual_seed(0)
    AutoModelForCausalLM.from_config(config, dtype=torch.bfloat16).save_pretrained(folder)


def memory_limit():
    """The quickest that these cores have been seen to read 1 GB, in bytes a second."""
    torch.set_num_threads(usable_cores())
    values, times = torch.ones(1 << 28), []
    for _ in range(9):
        start = time.perf_counter()
        values.sum()
        times.append(time.perf_counter() - start)
    return values.nbytes / min(times)


def main():
    if not ((folder := Path(sys.argv[1])) / "config.json").exists():
        make(folder)
    limit = memory_limit()
    decoder, times = Decoder(folder, select_kernels("bfloat16", usable_cores())), []
    decoder.allocate(16, BatchLimits(1, 1, 256))
    for position in range(200):
        batch, start = (
            make_batch([Chunk([random.randrange(VOCAB)], position, range(16), 1)]),
            time.perf_counter(),
        )
        decoder.forward(batch)
        times.append(time.perf_counter() - start)
    stored = sum(file.stat().st_size for file in folder.glob("*.safetensors"))
    unread = 2 * (LAYERS * (EXPERTS - CHOSEN) * 3 * HIDDEN * SIZE + VOCAB * HIDDEN)
    needed, seconds = (stored - unread) * decoder.weight_bytes / stored, statistics.median(times)
    print(f"{decoder.name}: {stored / 1e9:.2f} GB stored, {needed / 1e6:.0f} MB a step")
    print(f"{seconds * 1e3:.1f} ms, of memory's {limit / 1e9:.1f} GB/s: {needed / seconds / limit:.0%}")


if __name__ == "__main__":
    main()

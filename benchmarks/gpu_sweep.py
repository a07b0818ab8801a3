"""Times one layer's products of Llama-3.1-8B's shape, for each tiling of ours and for torch's own kernels.

python -m benchmarks.gpu_sweep
"""

import itertools
from contextlib import suppress
from unittest import mock

import torch
import triton

from aviary.kernels.gpu import products
from aviary.kernels.gpu.kernels import TritonKernels

SHAPES = [(6144, 4096), (4096, 4096), (28672, 4096), (4096, 14336)]
LAYERS = 4  # Or the weights would stay in the second cache.
# Columns, warps, stages and programs for each processor.
SETTINGS = list(itertools.product([32, 64, 128], [4, 8], [3, 5], [2, 4]))


def microseconds(calls):
    return 1e3 * triton.testing.do_bench_cudagraph(lambda: [call() for call in calls], rep=5) / LAYERS


def ours(matrices, rows, processors):
    inputs = [torch.randn(rows, size, dtype=torch.bfloat16, device="cuda") for _, size in SHAPES * LAYERS]
    outs = [x.new_empty(rows, matrix.outputs) for x, matrix in zip(inputs, matrices, strict=True)]
    calls = [
        lambda given=given: products.multiply(*given, processors)
        for given in zip(inputs, matrices, outs, strict=True)
    ]
    return microseconds(calls)


def torchs_int4(rows):
    calls = []
    for outputs, size in SHAPES * LAYERS:
        packed = torch._convert_weight_to_int4pack(
            torch.ones(outputs, size // 2, dtype=torch.uint8, device="cuda"), 8
        )
        x, steps = (
            torch.ones(shape, dtype=torch.bfloat16, device="cuda")
            for shape in ((rows, size), (size // 32, outputs, 2))
        )
        calls.append(lambda x=x, packed=packed, steps=steps: torch._weight_int4pack_mm(x, packed, 32, steps))
    return microseconds(calls)


def main():
    kernels, usual = TritonKernels(torch.bfloat16), products._tiling
    processors = torch.cuda.get_device_properties().multi_processor_count
    weights = [torch.randn(shape, dtype=torch.bfloat16, device="cuda") for shape in SHAPES * LAYERS]
    packers = {
        f"{bits} bits": lambda weight, bits=bits: kernels.pack(weight, bits=bits) for bits in (16, 8, 4)
    }
    packers |= {"FP8": kernels.pack_fp8} if torch.cuda.get_device_capability() >= (8, 9) else {}
    for name, pack in packers.items():
        matrices = list(map(pack, weights))
        for rows in (1, 64, 256):
            print(f"{name}, {rows} rows: {ours(matrices, rows, processors):.0f} us", flush=True)
            times = {}
            for setting in SETTINGS if name in ("8 bits", "4 bits") else ():
                changes = dict(zip(("columns", "warps", "stages", "per_processor"), setting, strict=True))
                with (
                    mock.patch.object(
                        products, "_tiling", lambda *given, changes=changes: usual(*given)._replace(**changes)
                    ),
                    mock.patch.object(products, "_MOST_QUANTIZED_ROWS", 256),
                    suppress(triton.OutOfResources),
                ):
                    times[str(changes)] = ours(matrices, rows, processors)
            for changes in sorted(times, key=times.get)[:3]:
                print(f"  {times[changes]:.0f} us with {changes}", flush=True)
    for rows in (1, 64, 256):
        print(f"torch's int4, {rows} rows: {torchs_int4(rows):.0f} us")


if __name__ == "__main__":
    main()

"""Everything to run on a machine with a GPU: the tests, the bare engine's benchmark, and serving over HTTP.

python -m tests.gpu [tests] [engine] [serving]

It needs neither Ray nor a download. If `make gpu-wheels` has filled build/gpu-wheels, those are used.
"""

import os
import subprocess
import sys
from pathlib import Path

import torch

ROOT = Path(__file__).parents[2]
# Most of the tests' time goes to compiling kernels, which processes can share out.
PARTS = {
    "tests": [
        "pytest",
        "tests/gpu",
        "-q",
        "-m",
        "not slow",
        "--numprocesses",
        "auto",
        "--maxprocesses",
        "12",
    ],
    "engine": ["benchmarks.gpu"],
    "serving": ["benchmarks.gpu_serving"],
}


def install_wheels():
    """Install them beside the machine's own packages, once, and return that folder."""
    wheels, target = sorted((ROOT / "build/gpu-wheels").glob("*.whl")), ROOT / "build/gpu-packages"
    if wheels and not target.exists():
        options = ["--quiet", "--no-index", "--no-deps", "--no-compile", "--target", target]
        subprocess.check_call([sys.executable, "-m", "pip", "install", *options, *wheels])
    return target


def main():
    if unknown := set(chosen := sys.argv[1:] or PARTS) - PARTS.keys():
        sys.exit(f"There is no part {unknown.pop()!r}. Choose among {', '.join(PARTS)}.")
    if not torch.cuda.is_available():
        sys.exit("torch finds no GPU. `make test` runs these kernels in Triton's interpreter.")
    environment = os.environ | {
        "PYTHONPATH": f"{ROOT}{os.pathsep}{install_wheels()}",
        "PYTHONUNBUFFERED": "1",
    }
    failed = [
        part
        for part in chosen
        if subprocess.call([sys.executable, "-m", *PARTS[part]], env=environment, cwd=ROOT)
    ]
    sys.exit(f"These parts failed: {', '.join(failed)}." if failed else 0)


if __name__ == "__main__":
    main()

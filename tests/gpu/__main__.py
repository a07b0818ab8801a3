"""The GPU tests, and then the GPU benchmark. They need neither Ray nor a download."""

import subprocess
import sys

import torch

if not torch.cuda.is_available():
    sys.exit("torch finds no GPU. `make test` runs these kernels in Triton's interpreter.")
# Most of the tests' time goes to compiling kernels, which processes can share out.
tests = ["pytest", "tests/gpu", "--quiet", "-m", "not slow", "--numprocesses", "auto", "--maxprocesses", "12"]
statuses = [subprocess.call([sys.executable, "-m", *arguments]) for arguments in (tests, ["benchmarks.gpu"])]
sys.exit(any(statuses))

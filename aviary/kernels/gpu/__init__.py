"""The kernels for NVIDIA GPUs, in Triton. Its interpreter runs them on a CPU, for tests."""

import os

os.environ.setdefault("TRITON_DEFAULT_FP_FUSION", "1")  # Later releases of Triton turn it off.

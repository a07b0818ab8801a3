"""One kernel interface, with a torch reference, C++ for CPUs and Triton for GPUs behind it."""

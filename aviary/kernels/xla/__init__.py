"""The kernel interface on JAX, for TPUs. It needs the tpu extra."""

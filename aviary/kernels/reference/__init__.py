"""The kernels in plain torch: the check on the native ones, float32 and float16, and the last resort."""

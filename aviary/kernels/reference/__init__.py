"""The kernels in plain torch. They check the native ones, run float32 and float16, and are the fallback."""

"""The Triton kernels: on a GPU if there is one, and otherwise in Triton's interpreter."""

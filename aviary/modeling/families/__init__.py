"""The families that the one decoder runs: where each keeps its tensors, and how it differs from Llama."""

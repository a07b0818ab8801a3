"""vLLM as an engine: a program of its own, which takes and gives token ids over HTTP. Never imported."""

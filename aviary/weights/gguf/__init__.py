"""GGUF files, which are given the small files of an ordinary checkpoint."""

"""Loads GGUF files, by generating the config and tokenizer files of an ordinary checkpoint."""

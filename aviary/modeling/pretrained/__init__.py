"""Models that run on transformers' own code."""

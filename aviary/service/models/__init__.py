"""Which models are served: apply, rollover, prune, eviction, and their names."""

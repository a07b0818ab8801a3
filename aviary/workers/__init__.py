"""A worker group, its ranks, and the one client of its engine."""

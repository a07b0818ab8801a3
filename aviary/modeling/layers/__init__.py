"""The parts of the one decoder. Each loads its share of the weights, and records its operations."""

"""Starting or joining Ray, and fitting models to its nodes."""

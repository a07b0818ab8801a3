"""Writes the files that other tools deploy Aviary from."""

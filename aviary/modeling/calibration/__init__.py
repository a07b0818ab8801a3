"""Quantizes a checkpoint ahead of time, with a text to calibrate on."""

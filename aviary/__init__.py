"""Aviary serves many language models from one OpenAI-compatible endpoint.

The public interface is the `aviary` command, the HTTP routes and the model file. Subpackages are internal.
"""

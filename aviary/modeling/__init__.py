"""Architectures as data over one decoder, their sharding and their weights."""

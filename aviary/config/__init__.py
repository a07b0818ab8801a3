"""Turns a YAML file into a frozen, validated model config."""

"""The Explorer: a page for trying and comparing models."""

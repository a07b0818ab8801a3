"""Code that runs in a contender's own process.

That may be a peer's Python, which lacks Aviary, so whatever only one side has is imported late.
"""

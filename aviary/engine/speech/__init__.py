"""Turns a recording into timed text, window by window. `runners/speech.py` batches many of them."""

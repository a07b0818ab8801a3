"""Whisper: its network and its special tokens."""

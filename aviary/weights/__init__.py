"""Turns a Hub id, an S3 mirror or a folder into a complete local snapshot."""

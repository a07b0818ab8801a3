"""From a Hub id, an S3 mirror or a folder to a complete local snapshot."""

"""The router's process: one request's life, from choosing a replica to its last token."""

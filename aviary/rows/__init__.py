"""What `aviary batch` and /v1/batches share: reading rows from a file, and saving the finished ones."""

"""Where a service keeps what outlasts it: a folder or an S3 bucket."""

"""A job's input and output, in every format."""

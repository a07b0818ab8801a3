"""What a job asks of the sampler: biases, penalties, grammars and watermarks."""

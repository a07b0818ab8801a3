"""Images. transformers' processors and towers make features, which take the place of tokens."""

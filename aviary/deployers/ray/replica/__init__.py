"""The process of one replica of a model's Serve deployment."""

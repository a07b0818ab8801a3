"""The wire protocols. They reach the models through a `Backend`, and never import Ray."""

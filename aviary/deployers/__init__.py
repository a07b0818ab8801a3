"""The ways to run a service: on Ray, or embedded. They start and stop models, and hold no policy."""

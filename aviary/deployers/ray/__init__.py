"""A service on Ray Serve: its coordinator, its routers and its models' replicas."""

"""JetStream's gRPC service."""

"""Routes for models that rerank or transcribe."""

"""Models that turn whole texts into states, for embeddings and reranking."""

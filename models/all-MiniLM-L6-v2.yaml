engine_config:
  model_id: sentence-transformers/all-MiniLM-L6-v2

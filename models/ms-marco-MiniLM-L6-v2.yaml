engine_config:
  model_id: cross-encoder/ms-marco-MiniLM-L6-v2

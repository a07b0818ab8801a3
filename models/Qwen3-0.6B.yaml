# For a laptop. It thinks before it answers, and calls tools.
engine_config:
  model_id: Qwen/Qwen3-0.6B

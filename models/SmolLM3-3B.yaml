# For a laptop with 8 GB free. It thinks before it answers, and calls tools.
engine_config:
  model_id: HuggingFaceTB/SmolLM3-3B

# For one GPU of 24 GB.
engine_config:
  model_id: openai/gpt-oss-20b
scaling_config:
  num_gpus_per_worker: 1

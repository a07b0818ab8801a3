# For one GPU of 80 GB.
engine_config:
  model_id: openai/gpt-oss-120b
scaling_config:
  num_gpus_per_worker: 1

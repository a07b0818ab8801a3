# For one GPU of 40 GB.
engine_config:
  model_id: Qwen/Qwen3-32B-AWQ
scaling_config:
  num_gpus_per_worker: 1

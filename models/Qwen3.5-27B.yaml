# For one GPU of 80 GB.
engine_config:
  model_id: Qwen/Qwen3.5-27B
  scheduler:
    policy: {max_total_tokens: 131072}
scaling_config:
  num_gpus_per_worker: 1

# A mixture of experts, for one GPU of 80 GB.
engine_config:
  model_id: Qwen/Qwen3-30B-A3B-Instruct-2507
  scheduler:
    policy: {max_total_tokens: 32768}
scaling_config:
  num_gpus_per_worker: 1
deployment_config:
  max_ongoing_requests: 256

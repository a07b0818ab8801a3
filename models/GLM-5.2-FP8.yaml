# For eight GPUs of 141 GB in one machine.
engine_config:
  model_id: zai-org/GLM-5.2-FP8
  scheduler:
    policy: {max_total_tokens: 262144}
scaling_config:
  num_workers: 8
  num_gpus_per_worker: 1
  placement_strategy: STRICT_PACK

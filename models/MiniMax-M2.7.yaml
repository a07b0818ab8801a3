# For four GPUs of 80 GB in one machine.
engine_config:
  model_id: MiniMaxAI/MiniMax-M2.7
scaling_config:
  num_workers: 4
  num_gpus_per_worker: 1
  placement_strategy: STRICT_PACK

# For one GPU of 80 GB.
engine_config:
  model_id: nvidia/Gemma-4-31B-IT-NVFP4
scaling_config:
  num_gpus_per_worker: 1

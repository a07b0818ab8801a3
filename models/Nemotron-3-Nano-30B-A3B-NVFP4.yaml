# For one GPU of 40 GB.
engine_config:
  model_id: nvidia/NVIDIA-Nemotron-3-Nano-30B-A3B-NVFP4
scaling_config:
  num_gpus_per_worker: 1

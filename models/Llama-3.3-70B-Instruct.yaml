# For four GPUs of 80 GB in one machine. It is gated: set HF_TOKEN.
engine_config:
  model_id: meta-llama/Llama-3.3-70B-Instruct
scaling_config:
  num_workers: 4
  num_gpus_per_worker: 1
  placement_strategy: STRICT_PACK
deployment_config:
  max_ongoing_requests: 256

# For one GPU of 24 GB. It is gated: set HF_TOKEN.
engine_config:
  model_id: meta-llama/Llama-3.1-8B-Instruct
  scheduler:
    policy: {max_total_tokens: 32768}
scaling_config:
  num_gpus_per_worker: 1
deployment_config:
  max_ongoing_requests: 256

# For a laptop with 8 GB free, or a small GPU.
engine_config:
  model_id: Qwen/Qwen3-4B-Instruct-2507
  model_init_kwargs: {quantize: int8}
  scheduler:
    policy: {max_total_tokens: 8192}

deployment_config:
  max_ongoing_requests: 1
engine_config:
  generation:
    generate_kwargs:
      top_k: 40
    stopping_sequences:
    - '###'
  hf_model_id: HuggingFaceTB/SmolLM2-135M-Instruct
  model_id: wren
  model_init_kwargs:
    revision: 12fd25f77366fa6b3b4b768ec3050bf629380bac

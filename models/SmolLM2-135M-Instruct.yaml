engine_config:
  model_id: HuggingFaceTB/SmolLM2-135M-Instruct

engine_config:
  model_id: HuggingFaceTB/SmolLM2-360M-Instruct

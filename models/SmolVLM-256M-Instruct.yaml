engine_config:
  model_id: HuggingFaceTB/SmolVLM-256M-Instruct

engine_config:
  model_id: HuggingFaceTB/SmolLM2-1.7B-Instruct
  speculation:
    method: draft
    model_id: HuggingFaceTB/SmolLM2-135M-Instruct

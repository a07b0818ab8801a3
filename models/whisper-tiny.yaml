engine_config:
  model_id: openai/whisper-tiny

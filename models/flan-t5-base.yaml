# An encoder-decoder, which runs on transformers.
engine_config:
  model_id: google/flan-t5-base
  generation:
    generate_kwargs: {temperature: 0}
    prompt_format:
      system: "{instruction}\n"
      user: "{instruction}\n"
      assistant: "{instruction}\n"
      trailing_assistant: ""

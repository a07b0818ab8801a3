# For a laptop. A mixture of experts, of which 0.4 billion weights work on each token.
engine_config:
  model_id: ibm-granite/granite-3.1-1b-a400m-instruct

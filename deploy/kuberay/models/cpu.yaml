engine_config:
  model_id: HuggingFaceTB/SmolLM2-135M-Instruct
scaling_config:
  num_cpus_per_worker: 2
deployment_config:
  autoscaling_config: {min_replicas: 1, max_replicas: 4}

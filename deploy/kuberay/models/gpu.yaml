engine_config:
  model_id: Qwen/Qwen2.5-7B-Instruct
scaling_config:
  num_gpus_per_worker: 1
deployment_config:
  autoscaling_config: {min_replicas: 1, max_replicas: 4}

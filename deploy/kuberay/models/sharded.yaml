# Two pods of four GPUs: tensor parallelism within a pod, and a pipeline between them.
engine_config:
  model_id: Qwen/Qwen2.5-72B-Instruct
scaling_config:
  num_workers: 8
  pipeline_stages: 2
  num_gpus_per_worker: 1
  pg_timeout_s: 1800
deployment_config:
  autoscaling_config: {min_replicas: 1, max_replicas: 2}

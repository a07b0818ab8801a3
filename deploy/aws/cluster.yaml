# A cluster for Ray's launcher, which adds GPU machines as models need them. See docs/deployment.md.
# Fill in REGISTRY and AMI.
cluster_name: aviary
max_workers: 4
idle_timeout_minutes: 10

provider:
  type: aws
  region: us-west-2
  cache_stopped_nodes: false

auth:
  ssh_user: ubuntu

docker:
  container_name: aviary
  head_image: REGISTRY/aviary:cpu
  worker_image: REGISTRY/aviary:cuda
  run_options:
    - --no-healthcheck
    - --ulimit nofile=65536:65536
    - --volume aviary-weights:/weights
    - --env AVIARY_AUTOSCALED=1
    - --env RAY_AUTH_MODE=token
    - --env RAY_AUTH_TOKEN_PATH=/home/aviary/cluster/ray-token
    - --env RAY_USAGE_STATS_ENABLED=0
    - --env RAY_USAGE_STATS_REPORT_URL=disabled
    - --env RAY_worker_niceness=0
  worker_run_options:
    - --gpus all # The launcher adds a runtime only if Docker's configuration names NVIDIA's.

# It holds ray-token, keys.yaml and models/.
file_mounts:
  /home/aviary/cluster: ~/aviary-cluster

head_node_type: head
available_node_types:
  head:
    resources: {CPU: 0, memory: 0} # No model runs here.
    node_config:
      InstanceType: m7i.xlarge
      ImageId: &ami AMI # Ubuntu with Docker and an NVIDIA driver for CUDA 13, such as AWS's Deep Learning Base AMI.
      BlockDeviceMappings: &disk
        - DeviceName: /dev/sda1
          Ebs: {VolumeSize: 300, VolumeType: gp3, Encrypted: true}
  gpu:
    min_workers: 0
    max_workers: 4
    resources: {}
    node_config:
      InstanceType: g6e.2xlarge
      ImageId: *ami
      # The launcher gives only the head a role. For weights in a private bucket, name one that can read it:
      # IamInstanceProfile: {Arn: ARN}
      BlockDeviceMappings: *disk

# The images have everything. Left out, these would be Ray's defaults, which install packages.
setup_commands: []
head_setup_commands: []
worker_setup_commands: []

head_start_ray_commands:
  - ray stop
  - ray start --head --port=6379 --autoscaling-config=~/ray_bootstrap_config.yaml
worker_start_ray_commands:
  - ray stop
  - ray start --address=$RAY_HEAD_IP:6379

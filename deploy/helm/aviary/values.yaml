# ray: a KubeRay RayService. standalone: plain pods of the embedded server, with no Ray.
mode: ray

# By default, the release's.
nameOverride: ""
namespaceOverride: ""

# Built from docker/Dockerfile. Give each build a tag of its own.
image: aviary:cpu
imagePullSecrets: []

# Each is a name from the catalog, a Hub id, or the contents of a model file.
models:
  - SmolLM2-135M-Instruct

# Keys, usage, uploads, batches and votes.
state:
  # An s3:// URI. Without one, the state is on the claim NAME-state, which outlasts the release.
  bucket: ""
  size: 10Gi
  storageClassName: ""
  # With ReadWriteOnce, the pods that hold the state share a node.
  accessMode: ReadWriteOnce

# A ReadWriteMany claim for downloaded weights. Without one, each new pod downloads its models.
weightsClaim: ""

# Secrets that you make: see docs/guides/kubernetes.md.
secrets:
  apiKeys: "" # Has keys.yaml. By default NAME-api-keys.
  rayToken: "" # Has auth_token. By default NAME-ray-token.
  credentials: "" # Optional variables, such as HF_TOKEN and AVIARY_ADMIN_KEY. By default NAME-credentials.
  tls: "" # A TLS Secret, with which the API serves HTTPS. With Ray, it needs ray.redis.

serviceAccount:
  create: false
  name: ""
  annotations: {}

# For every pod.
nodeSelector: {}
tolerations: []
podLabels: {}
podAnnotations: {}
priorityClassName: ""
env: []

networkPolicy:
  enabled: true
  # Who may call the API, beside the pods of this namespace. Name those of the Ingress and of Prometheus.
  clientNamespaces: []
  clients: [] # Further NetworkPolicy peers, such as an ipBlock.

ingress:
  enabled: false
  className: ""
  host: ""
  tlsSecret: ""
  annotations: {}

serviceMonitor:
  enabled: false
  labels: {}
  interval: 15s
  # The key that Prometheus sends. By default, AVIARY_ADMIN_READ_KEY in the credentials.
  keySecret: {}
  tlsConfig: {}

ray:
  # HOST:PORT. With it, routers get pods of their own, and answers go on without the head. It needs a bucket.
  redis: ""
  # Further arguments of the Serve application: see docs/ray-serve.md.
  args: {}
  # How long the old cluster stays after an upgrade. By default, as long as a model's streams may drain.
  deletionDelaySeconds: null
  # In each group, `pod` and `container` set fields of the pod's spec and of its container. The other keys
  # are KubeRay's. `aviary deploy kuberay --helm-values` prints a group that is sized for each model.
  head: {}
  routers: {}
  workerGroups:
    - groupName: default
      replicas: 1
      minReplicas: 1
      maxReplicas: 8
      disruptionBudget: false # With true, a drain leaves one of its pods. That needs two replicas.
      container:
        resources:
          requests: {cpu: 4, memory: 6Gi, ephemeral-storage: 12Gi}
          limits: {cpu: 4, memory: 6Gi}

standalone:
  replicas: 2
  # Each pod serves every model.
  resources:
    requests: {cpu: 2, memory: 4Gi, ephemeral-storage: 12Gi}
    limits: {memory: 4Gi}
  drainSeconds: 120
  args: [] # Further flags of `aviary run`.

# Answers a file of requests on GPUs, then deletes its cluster. It needs the Secret aviary-ray-token, and
# reads aviary-credentials: see docs/deployment.md.
apiVersion: ray.io/v1
kind: RayJob
metadata:
  name: aviary-batch
spec:
  # Status 3 means that some rows were refused, which no new try would mend. The output has their errors.
  entrypoint: >-
    aviary batch --model Qwen/Qwen2.5-7B-Instruct
    --input s3://BUCKET/requests.jsonl --output s3://BUCKET/answers.jsonl --instances 2
    || [ $? = 3 ]
  submissionMode: HTTPMode # The operator submits it, so no other pod needs the dashboard.
  backoffLimit: 2 # A new try resumes from the bucket.
  shutdownAfterJobFinishes: true
  ttlSecondsAfterFinished: 300
  rayClusterSpec:
    rayVersion: "2.61.0"
    authOptions: {mode: token, secretName: aviary-ray-token}
    headGroupSpec:
      rayStartParams: {num-cpus: "0", memory: "0"}
      template:
        metadata:
          labels: &labels {app.kubernetes.io/instance: aviary-batch, app.kubernetes.io/part-of: aviary}
        spec:
          automountServiceAccountToken: false
          securityContext: &pod-security
            runAsNonRoot: true
            runAsUser: 1000
            fsGroup: 1000
            seccompProfile: {type: RuntimeDefault}
          volumes: &volumes
            - {name: shm, emptyDir: {medium: Memory}}
            - {name: weights, emptyDir: {}}
          containers:
            - name: ray
              image: aviary:cuda # The job runs here, and plans for GPUs only if its torch has CUDA.
              resources: {requests: {cpu: 2, memory: 8Gi}, limits: {memory: 8Gi}}
              env: &env
                - {name: RAY_USAGE_STATS_ENABLED, value: "0"}
                - {name: RAY_USAGE_STATS_REPORT_URL, value: disabled}
              envFrom: &credentials [{secretRef: {name: aviary-credentials, optional: true}}]
              securityContext: &security {allowPrivilegeEscalation: false, capabilities: {drop: [ALL]}}
              volumeMounts: &mounts
                - {name: shm, mountPath: /dev/shm}
                - {name: weights, mountPath: /weights}
    workerGroupSpecs:
      - groupName: gpu
        replicas: 2
        minReplicas: 2
        maxReplicas: 2
        rayStartParams: {}
        template:
          metadata:
            labels: *labels
          spec:
            automountServiceAccountToken: false
            securityContext: *pod-security
            volumes: *volumes
            tolerations: [{key: nvidia.com/gpu, operator: Exists, effect: NoSchedule}]
            containers:
              - name: ray
                image: aviary:cuda
                resources: {limits: {cpu: 4, memory: 24Gi, nvidia.com/gpu: 1}}
                env: *env
                envFrom: *credentials
                securityContext: *security
                volumeMounts: *mounts
---
apiVersion: networking.k8s.io/v1
kind: NetworkPolicy
metadata:
  name: aviary-batch
spec:
  podSelector: &own
    matchLabels: {app.kubernetes.io/instance: aviary-batch, app.kubernetes.io/part-of: aviary}
  policyTypes: [Ingress]
  ingress:
    - from: [{podSelector: *own}]
    - from:
        - namespaceSelector: {}
          podSelector: {matchLabels: {app.kubernetes.io/component: kuberay-operator}}
      ports: [{port: 8265}]

# `make generated` writes this file from aviary/deploy/helm.py.
objects:
- apiVersion: ray.io/v1
  kind: RayService
  metadata:
    name: release-name
    labels:
      app.kubernetes.io/instance: release-name
      app.kubernetes.io/part-of: aviary
  spec:
    serveConfigV2: |
      http_options:
        host: '0.0.0.0'
        port: 8000
      logging_config:
        enable_access_log: false
      applications:
      - name: aviary
        route_prefix: /
        import_path: aviary.backend:router_application
        args:
          models:
          - engine_config:
              model_id: release-name-model
            scaling_config:
              num_gpus_per_worker: 0.0
              resources_per_worker:
                release-name-model-222773: 1.0
            deployment_config:
              autoscaling_config:
                min_replicas: 2
              ray_actor_options:
                resources:
                  release-name-model-222773-replica: 1.0
          log_format: json
          keep_trying: true
    rayClusterDeletionDelaySeconds: 600
    rayClusterConfig:
      rayVersion: '2.61.0'
      authOptions:
        mode: token
        secretName: release-name-ray-token
      enableInTreeAutoscaling: true
      autoscalerOptions:
        version: v2
        securityContext:
          allowPrivilegeEscalation: false
          capabilities:
            drop:
            - ALL
      headGroupSpec:
        rayStartParams:
          num-cpus: '0'
          memory: '0'
          resources: '''{"aviary-head": 1}'''
          object-store-memory: '536870912'
        headService:
          metadata:
            labels:
              app.kubernetes.io/instance: release-name
              app.kubernetes.io/part-of: aviary
          spec:
            type: ClusterIP
            publishNotReadyAddresses: true
        template:
          metadata:
            labels:
              app.kubernetes.io/instance: release-name
              app.kubernetes.io/part-of: aviary
              aviary/state: volume
          spec:
            terminationGracePeriodSeconds: 60
            enableServiceLinks: false
            securityContext:
              runAsNonRoot: true
              runAsUser: 1000
              fsGroup: 1000
              fsGroupChangePolicy: OnRootMismatch
              seccompProfile:
                type: RuntimeDefault
            containers:
            - name: ray
              image: release-name-image
              resources:
                requests:
                  cpu: 2
                  memory: 6Gi
                limits:
                  memory: 6Gi
              ports:
              - name: serve
                containerPort: 8000
              - name: gcs-server
                containerPort: 6379
              - name: dashboard
                containerPort: 8265
              env:
              - name: AVIARY_AUTOSCALED
                value: '1'
              - name: RAY_USAGE_STATS_ENABLED
                value: '0'
              - name: RAY_USAGE_STATS_REPORT_URL
                value: disabled
              - name: RAY_SERVE_PROXY_USE_GRPC
                value: '1'
              - name: RAY_SERVE_REPLICA_GRPC_MAX_MESSAGE_LENGTH
                value: '2147483647'
              - name: RAY_SERVE_PROXY_HEALTH_CHECK_PERIOD_S
                value: '0.5'
              - name: RAY_worker_niceness
                value: '0'
              - name: RAY_GRACEFUL_SHUTDOWN_DRAIN_TIMEOUT_S
                value: '30'
              - name: AVIARY_API_KEYS_FILE
                value: /etc/aviary/keys.yaml
              - name: AVIARY_VLLM_VERSION
                value: '0.32.0'
              - name: AVIARY_STATE
                value: /state
              startupProbe:
                httpGet:
                  path: /api/healthz
                  port: 52365
                periodSeconds: 5
                timeoutSeconds: 5
                failureThreshold: 60
              livenessProbe:
                httpGet:
                  path: /api/healthz
                  port: 52365
                periodSeconds: 5
                timeoutSeconds: 5
                failureThreshold: 24
              readinessProbe:
                httpGet:
                  path: /api/healthz
                  port: 52365
                periodSeconds: 5
                timeoutSeconds: 5
                failureThreshold: 2
              securityContext:
                allowPrivilegeEscalation: false
                capabilities:
                  drop:
                  - ALL
              volumeMounts:
              - name: shm
                mountPath: /dev/shm
              - name: weights
                mountPath: /weights
              - name: keys
                mountPath: /etc/aviary
                readOnly: true
              - name: state
                mountPath: /state
              envFrom:
              - secretRef:
                  name: release-name-credentials
                  optional: true
            volumes:
            - name: shm
              emptyDir:
                medium: Memory
                sizeLimit: 2Gi
            - name: weights
              emptyDir: {}
            - name: keys
              secret:
                secretName: release-name-api-keys
            - name: state
              persistentVolumeClaim:
                claimName: release-name-state
            affinity:
              podAffinity:
                requiredDuringSchedulingIgnoredDuringExecution:
                - labelSelector:
                    matchLabels:
                      app.kubernetes.io/instance: release-name
                      app.kubernetes.io/part-of: aviary
                      aviary/state: volume
                  topologyKey: kubernetes.io/hostname
      workerGroupSpecs:
      - groupName: default
        replicas: 2
        minReplicas: 2
        maxReplicas: 64
        rayStartParams:
          resources: '''{}'''
          object-store-memory: '536870912'
        template:
          metadata:
            labels:
              app.kubernetes.io/instance: release-name
              app.kubernetes.io/part-of: aviary
            annotations:
              aviary/pods: 2 to 64
          spec:
            terminationGracePeriodSeconds: 630
            enableServiceLinks: false
            securityContext:
              runAsNonRoot: true
              runAsUser: 1000
              fsGroup: 1000
              fsGroupChangePolicy: OnRootMismatch
              seccompProfile:
                type: RuntimeDefault
            containers:
            - name: ray
              image: release-name-image
              resources:
                requests:
                  cpu: 4
                  memory: 6Gi
                  ephemeral-storage: 12Gi
                limits:
                  cpu: 4
                  memory: 6Gi
              ports:
              - name: serve
                containerPort: 8000
              env:
              - name: AVIARY_AUTOSCALED
                value: '1'
              - name: RAY_USAGE_STATS_ENABLED
                value: '0'
              - name: RAY_USAGE_STATS_REPORT_URL
                value: disabled
              - name: RAY_SERVE_PROXY_USE_GRPC
                value: '1'
              - name: RAY_SERVE_REPLICA_GRPC_MAX_MESSAGE_LENGTH
                value: '2147483647'
              - name: RAY_SERVE_PROXY_HEALTH_CHECK_PERIOD_S
                value: '0.5'
              - name: RAY_worker_niceness
                value: '0'
              - name: RAY_GRACEFUL_SHUTDOWN_DRAIN_TIMEOUT_S
                value: '600'
              startupProbe:
                httpGet:
                  path: /api/healthz
                  port: 52365
                periodSeconds: 5
                timeoutSeconds: 5
                failureThreshold: 60
              livenessProbe:
                httpGet:
                  path: /api/healthz
                  port: 52365
                periodSeconds: 5
                timeoutSeconds: 5
                failureThreshold: 24
              readinessProbe:
                httpGet:
                  path: /-/healthz
                  port: 8000
                periodSeconds: 5
                timeoutSeconds: 5
                failureThreshold: 2
              securityContext:
                allowPrivilegeEscalation: false
                capabilities:
                  drop:
                  - ALL
              volumeMounts:
              - name: shm
                mountPath: /dev/shm
              - name: weights
                mountPath: /weights
            volumes:
            - name: shm
              emptyDir:
                medium: Memory
                sizeLimit: 2Gi
            - name: weights
              emptyDir: {}
            automountServiceAccountToken: false
- apiVersion: v1
  kind: PersistentVolumeClaim
  metadata:
    name: release-name-state
    labels:
      app.kubernetes.io/instance: release-name
      app.kubernetes.io/part-of: aviary
  spec:
    accessModes:
    - ReadWriteOnce
    resources:
      requests:
        storage: 10Gi
- apiVersion: policy/v1
  kind: PodDisruptionBudget
  metadata:
    name: release-name-default
    labels:
      app.kubernetes.io/instance: release-name
      app.kubernetes.io/part-of: aviary
  spec:
    selector:
      matchLabels:
        app.kubernetes.io/instance: release-name
        app.kubernetes.io/part-of: aviary
        ray.io/group: default
    minAvailable: 1
    unhealthyPodEvictionPolicy: AlwaysAllow
- apiVersion: networking.k8s.io/v1
  kind: NetworkPolicy
  metadata:
    name: release-name
    labels:
      app.kubernetes.io/instance: release-name
      app.kubernetes.io/part-of: aviary
  spec:
    podSelector:
      matchLabels:
        app.kubernetes.io/instance: release-name
        app.kubernetes.io/part-of: aviary
    policyTypes:
    - Ingress
    ingress:
    - from:
      - podSelector: {}
      ports:
      - port: 8000
    - from:
      - podSelector:
          matchLabels:
            app.kubernetes.io/instance: release-name
            app.kubernetes.io/part-of: aviary
    - from:
      - namespaceSelector: {}
        podSelector:
          matchLabels:
            app.kubernetes.io/component: kuberay-operator
      ports:
      - port: 8265
      - port: 8000

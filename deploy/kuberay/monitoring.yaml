# A small Prometheus and Grafana for the RayService named aviary. Their data lasts as long as their pods.
# They need the ConfigMaps and Secrets that docs/guides/kubernetes.md makes.
apiVersion: v1
kind: ConfigMap
metadata:
  name: aviary-prometheus
data:
  prometheus.yml: |
    global: {scrape_interval: 15s}
    rule_files: [alerts.yml]
    scrape_configs:
      - job_name: aviary
        authorization: {credentials_file: /etc/prometheus/key}
        static_configs:
          - targets: ["aviary-head-svc:8000"] # One address gives the whole service's totals.
---
apiVersion: apps/v1
kind: Deployment
metadata:
  name: aviary-monitoring
spec:
  selector:
    matchLabels: {app.kubernetes.io/name: aviary-monitoring}
  template:
    metadata:
      labels: {app.kubernetes.io/name: aviary-monitoring}
    spec:
      automountServiceAccountToken: false
      # Grafana's data source has this name. Being in one pod, the two need no Service.
      hostAliases: [{ip: 127.0.0.1, hostnames: [prometheus]}]
      securityContext:
        runAsNonRoot: true
        runAsUser: 472
        fsGroup: 472
        seccompProfile: {type: RuntimeDefault}
      containers:
        - name: prometheus
          image: prom/prometheus:v3.5.0
          args:
            - --config.file=/etc/prometheus/prometheus.yml
            - --storage.tsdb.path=/prometheus
            - --web.listen-address=127.0.0.1:9090
          resources: {requests: {cpu: 100m, memory: 256Mi}, limits: {memory: 1Gi}}
          securityContext: {allowPrivilegeEscalation: false, capabilities: {drop: [ALL]}}
          volumeMounts:
            - {name: prometheus, mountPath: /etc/prometheus}
            - {name: series, mountPath: /prometheus}
        - name: grafana
          image: grafana/grafana:12.1.0
          env:
            - name: GF_SECURITY_ADMIN_PASSWORD
              valueFrom: {secretKeyRef: {name: aviary-monitoring, key: grafana-password}}
            - {name: GF_ANALYTICS_REPORTING_ENABLED, value: "false"}
          ports: [{name: grafana, containerPort: 3000}]
          readinessProbe: {httpGet: {path: /api/health, port: grafana}}
          resources: {requests: {cpu: 100m, memory: 256Mi}, limits: {memory: 1Gi}}
          securityContext: {allowPrivilegeEscalation: false, capabilities: {drop: [ALL]}}
          volumeMounts:
            - {name: grafana-data, mountPath: /var/lib/grafana}
            - {name: grafana, mountPath: /var/lib/grafana/dashboards/aviary.json, subPath: aviary.json}
            - {name: grafana, mountPath: /etc/grafana/provisioning/datasources/aviary.yml, subPath: datasources.yml}
            - {name: grafana, mountPath: /etc/grafana/provisioning/dashboards/aviary.yml, subPath: dashboards.yml}
      volumes:
        - {name: series, emptyDir: {}}
        - {name: grafana-data, emptyDir: {}}
        - {name: grafana, configMap: {name: aviary-monitoring}}
        - name: prometheus
          projected:
            sources:
              - configMap: {name: aviary-prometheus}
              - configMap: {name: aviary-monitoring, items: [{key: alerts.yml, path: alerts.yml}]}
              - secret: {name: aviary-monitoring, items: [{key: api-key, path: key}]}

{{- define "aviary.standaloneContainer" -}}
{{- $scheme := ternary "HTTPS" "HTTP" (not (empty .Values.secrets.tls)) -}}
name: aviary
args:
  - aviary
  - run
  - --embedded
  - --host=0.0.0.0
  - --log-format=json
  - --restore
  {{- /* Pods of one name share their models. Those of an older release must not follow the new one's. */}}
  - --service-name={{ include "aviary.name" . }}-{{ toJson .Values.models | sha256sum | trunc 8 }}
  - --drain-s={{ int .Values.standalone.drainSeconds }}
  {{- with .Values.state.bucket }}
  - {{ printf "--state=%s" . | quote }}
  {{- end }}
  {{- if .Values.secrets.tls }}
  - --tls-cert=/etc/aviary-tls/tls.crt
  - --tls-key=/etc/aviary-tls/tls.key
  {{- end }}
  {{- range .Values.models }}
  {{- /* Kubernetes reads $(NAME) in an argument as a variable, and $$ as $. */}}
  - {{ printf "--model=%s" (ternary . (toJson .) (kindIs "string" .)) | replace "$" "$$" | toJson }}
  {{- end }}
  {{- range .Values.standalone.args }}
  - {{ quote . }}
  {{- end }}
ports: [{name: serve, containerPort: 8000}]
resources: {{ toJson .Values.standalone.resources }}
{{- /* A pod takes no request until a model can answer. Downloads may take an hour. */}}
startupProbe: {httpGet: {path: /health, port: serve, scheme: {{ $scheme }}}, periodSeconds: 5, timeoutSeconds: 5, failureThreshold: 720}
readinessProbe: {httpGet: {path: /health, port: serve, scheme: {{ $scheme }}}, periodSeconds: 5, timeoutSeconds: 5, failureThreshold: 2}
livenessProbe: {httpGet: {path: /v1/health_check, port: serve, scheme: {{ $scheme }}}, periodSeconds: 5, timeoutSeconds: 5, failureThreshold: 24}
{{- /* After SIGTERM the port is closed, so the pod must have left the Service by then. */}}
lifecycle: {preStop: {exec: {command: [sleep, "10"]}}}
{{- end -}}

{{- if eq .Values.mode "standalone" }}
{{- $labels := include "aviary.labels" . | fromYaml }}
{{- $_ := set $labels "app.kubernetes.io/component" "server" }}

{{- /* A pod has the security settings, the secrets and the state of a Ray head. */}}
{{- $template := (first (include "aviary.base" . | fromYaml).objects).spec.rayClusterConfig.headGroupSpec.template }}
{{- $pod := $template.spec }}
{{- $container := first $pod.containers }}
{{- $_ := merge $template.metadata.labels $labels }}
{{- include "aviary.set" (list $container (include "aviary.standaloneContainer" . | fromYaml)) }}
{{- $env := list }}
{{- range $container.env }}
  {{- if has .name (list "AVIARY_API_KEYS_FILE" "AVIARY_STATE") }}{{ $env = append $env . }}{{ end }}
{{- end }}
{{- $_ := set $container "env" $env }}
{{- $_ := set $container.securityContext "readOnlyRootFilesystem" true }}
{{- $_ := set $pod "automountServiceAccountToken" false }}
{{- $_ := set $pod "terminationGracePeriodSeconds" (add .Values.standalone.drainSeconds 40) }}
{{- $_ := set $pod "topologySpreadConstraints" (list (dict "maxSkew" 1 "topologyKey" "kubernetes.io/hostname" "whenUnsatisfiable" "ScheduleAnyway" "labelSelector" (dict "matchLabels" $labels))) }}
{{- range $volume, $folder := dict "home" "/home/aviary" "tmp" "/tmp" }}
  {{- $_ := set $pod "volumes" (append $pod.volumes (dict "name" $volume "emptyDir" dict)) }}
  {{- $_ := set $container "volumeMounts" (append $container.volumeMounts (dict "name" $volume "mountPath" $folder)) }}
{{- end }}
{{- with .Values.secrets.tls }}
  {{- $_ := set $pod "volumes" (append $pod.volumes (dict "name" "tls" "secret" (dict "secretName" .))) }}
  {{- $_ := set $container "volumeMounts" (append $container.volumeMounts (dict "name" "tls" "mountPath" "/etc/aviary-tls" "readOnly" true)) }}
{{- end }}
{{- include "aviary.completePod" (list . $template) }}
apiVersion: apps/v1
kind: Deployment
metadata:
  {{- include "aviary.metadata" . | nindent 2 }}
spec:
  replicas: {{ int .Values.standalone.replicas }}
  strategy:
    rollingUpdate: {maxUnavailable: 0, maxSurge: 1}
  progressDeadlineSeconds: 3600
  selector:
    matchLabels: {{ toJson $labels }}
  template:
    {{- toYaml $template | nindent 4 }}
---
apiVersion: v1
kind: Service
metadata:
  name: {{ include "aviary.service" . }}
  namespace: {{ include "aviary.namespace" . | quote }}
  labels:
    {{- include "aviary.labels" . | nindent 4 }}
spec:
  selector: {{ toJson $labels }}
  ports: [{name: serve, port: 8000, targetPort: serve}]
{{- /* Pods that share a node's volume can only move together, so a budget would block a drain. */}}
{{- if or .Values.state.bucket (eq .Values.state.accessMode "ReadWriteMany") }}
---
apiVersion: policy/v1
kind: PodDisruptionBudget
metadata:
  {{- include "aviary.metadata" . | nindent 2 }}
spec:
  maxUnavailable: 1
  unhealthyPodEvictionPolicy: AlwaysAllow
  selector:
    matchLabels: {{ toJson $labels }}
{{- end }}
{{- end }}

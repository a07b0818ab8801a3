{{- define "aviary.name" -}}
{{- $name := .Values.nameOverride | default .Release.Name -}}
{{- if not (regexMatch "^[a-z]([a-z0-9-]{0,45}[a-z0-9])?$" $name) -}}
{{- fail "The release's name must have at most 47 lower-case letters, digits and hyphens, and begin with a letter. Set nameOverride." -}}
{{- end -}}
{{- $name -}}
{{- end -}}

{{- define "aviary.namespace" -}}
{{- .Values.namespaceOverride | default .Release.Namespace -}}
{{- end -}}

{{- define "aviary.labels" -}}
app.kubernetes.io/instance: {{ include "aviary.name" . | quote }}
app.kubernetes.io/part-of: aviary
{{- end -}}

{{- define "aviary.metadata" -}}
name: {{ include "aviary.name" . | quote }}
namespace: {{ include "aviary.namespace" . | quote }}
labels:
  {{- include "aviary.labels" . | nindent 2 }}
{{- end -}}

{{- define "aviary.credentials" -}}
{{- .Values.secrets.credentials | default (printf "%s-credentials" (include "aviary.name" .)) -}}
{{- end -}}

{{- define "aviary.serviceAccount" -}}
{{- .Values.serviceAccount.name | default (ternary (include "aviary.name" .) "" .Values.serviceAccount.create) -}}
{{- end -}}

{{/* The Service that clients call, on port 8000. */}}
{{- define "aviary.service" -}}
{{- include "aviary.name" . }}-{{ ternary "head-svc" "api" (and (eq .Values.mode "ray") (not .Values.ray.redis)) -}}
{{- end -}}

{{/* The objects that `aviary deploy kuberay` would print, with this release's names. */}}
{{- define "aviary.base" -}}
{{- $name := include "aviary.name" . -}}
{{- $base := ternary "bucket" "volume" (not (empty .Values.state.bucket)) -}}
{{- if eq .Values.mode "ray" -}}
  {{- if and .Values.ray.redis (not .Values.state.bucket) -}}
    {{- fail "ray.redis puts routers in pods of their own, so set state.bucket too." -}}
  {{- else if and .Values.secrets.tls (not .Values.ray.redis) -}}
    {{- fail "secrets.tls is for the routers' own pods. Set ray.redis, or end TLS at the Ingress with ingress.tlsSecret." -}}
  {{- else if .Values.ray.redis -}}
    {{- $base = ternary "redis-tls" "redis" (not (empty .Values.secrets.tls)) -}}
  {{- end -}}
{{- end -}}
{{- /* Each stands alone at the end of a line, and is quoted, since a name such as `y` is not text in YAML. */ -}}
{{- $text := .Files.Get (printf "files/%s.yaml" $base) -}}
{{- range $placeholder, $value := dict
  "release-name-image" .Values.image
  "release-name-redis:6379" .Values.ray.redis
  "release-name-tls" .Values.secrets.tls
  "release-name-credentials" (include "aviary.credentials" .)
  "release-name-api-keys" (.Values.secrets.apiKeys | default (printf "%s-api-keys" $name))
  "release-name-ray-token" (.Values.secrets.rayToken | default (printf "%s-ray-token" $name))
  "release-name" $name
-}}
  {{- $text = replace (printf " %s\n" $placeholder) (printf " %s\n" (quote $value)) $text -}}
{{- end -}}
{{- replace " release-name-" (printf " %s-" $name) $text -}}
{{- end -}}

{{/* Sets each key of the second map in the first. Unlike `merge`, it replaces a value whole. */}}
{{- define "aviary.set" -}}
{{- range $key, $value := index . 1 }}{{ $_ := set (index $ 0) $key (deepCopy $value) }}{{ end -}}
{{- end -}}

{{/* Takes the root and a pod template, and adds to the template what the values give every pod. */}}
{{- define "aviary.completePod" -}}
{{- $root := index . 0 -}}
{{- $values := $root.Values -}}
{{- $template := index . 1 -}}
{{- $pod := $template.spec -}}
{{- $container := first $pod.containers -}}
{{- $_ := merge $template.metadata.labels $values.podLabels -}}
{{- with $values.podAnnotations }}{{ $_ := set $template.metadata "annotations" (merge (dict) ($template.metadata.annotations | default dict) .) }}{{ end -}}
{{- with $values.nodeSelector }}{{ $_ := set $pod "nodeSelector" (merge (dict) ($pod.nodeSelector | default dict) .) }}{{ end -}}
{{- with $values.tolerations }}{{ $_ := set $pod "tolerations" (concat ($pod.tolerations | default list) .) }}{{ end -}}
{{- with $values.imagePullSecrets }}{{ $_ := set $pod "imagePullSecrets" . }}{{ end -}}
{{- with $values.priorityClassName }}{{ $_ := set $pod "priorityClassName" . }}{{ end -}}
{{- with include "aviary.serviceAccount" $root }}{{ $_ := set $pod "serviceAccountName" . }}{{ end -}}
{{- with $values.env }}{{ $_ := set $container "env" (concat $container.env .) }}{{ end -}}
{{- if and (hasKey $template.metadata.labels "aviary/state") (eq $values.state.accessMode "ReadWriteMany") -}}
  {{- $_ := unset ($pod.affinity | default dict) "podAffinity" -}}
{{- end -}}
{{- range $pod.volumes -}}
  {{- if and (eq .name "weights") $values.weightsClaim -}}
    {{- $_ := set (unset . "emptyDir") "persistentVolumeClaim" (dict "claimName" $values.weightsClaim) -}}
  {{- end -}}
{{- end -}}
{{- end -}}

{{/* Takes the root, a group of the RayCluster and the group's values, and lays the values over the group. */}}
{{- define "aviary.completeGroup" -}}
{{- $group := index . 1 -}}
{{- $overlay := index . 2 -}}
{{- include "aviary.set" (list $group (omit $overlay "pod" "container" "disruptionBudget")) -}}
{{- include "aviary.set" (list $group.template.spec $overlay.pod) -}}
{{- include "aviary.set" (list (first $group.template.spec.containers) $overlay.container) -}}
{{- include "aviary.completePod" (list (index . 0) $group.template) -}}
{{- end -}}

{{/* Takes the root and an object, and prints the object in the release's namespace. */}}
{{- define "aviary.print" -}}
{{- $object := index . 1 -}}
{{- $_ := set $object.metadata "namespace" (include "aviary.namespace" (index . 0)) }}
---
{{ toYaml $object }}
{{- end -}}

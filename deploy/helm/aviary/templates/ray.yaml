{{- if eq .Values.mode "ray" }}
{{- $objects := (include "aviary.base" . | fromYaml).objects }}
{{- $service := first $objects }}
{{- $cluster := $service.spec.rayClusterConfig }}

{{- $serve := fromYaml $service.spec.serveConfigV2 }}
{{- $arguments := (first $serve.applications).args }}
{{- $_ := set $arguments "models" .Values.models }}
{{- with .Values.state.bucket }}{{ $_ := set $arguments "state" . }}{{ end }}
{{- include "aviary.set" (list $arguments .Values.ray.args) }}
{{- $_ := set $service.spec "serveConfigV2" (toYaml $serve) }}
{{- if not (kindIs "invalid" .Values.ray.deletionDelaySeconds) }}
  {{- $_ := set $service.spec "rayClusterDeletionDelaySeconds" .Values.ray.deletionDelaySeconds }}
{{- end }}

{{- include "aviary.completeGroup" (list . $cluster.headGroupSpec .Values.ray.head) }}
{{- /* The base has the routers' group, if any, and then a group for each of ours to start from. */}}
{{- $groups := initial $cluster.workerGroupSpecs }}
{{- range $groups }}{{ include "aviary.completeGroup" (list $ . $.Values.ray.routers) }}{{ end }}
{{- range .Values.ray.workerGroups }}
  {{- $group := deepCopy (last $cluster.workerGroupSpecs) }}
  {{- include "aviary.completeGroup" (list $ $group .) }}
  {{- $_ := set $group.template.metadata.annotations "aviary/pods" (printf "%d to %d" (int $group.minReplicas) (int $group.maxReplicas)) }}
  {{- $groups = append $groups $group }}
{{- end }}
{{- $_ := set $cluster "workerGroupSpecs" $groups }}

{{- range $object := $objects }}
  {{- if has .kind (list "RayService" "Service") }}
    {{- include "aviary.print" (list $ .) }}
  {{- else if eq .kind "PodDisruptionBudget" }}
    {{- if eq (get .spec.selector.matchLabels "ray.io/group") "routers" }}
      {{- include "aviary.print" (list $ .) }}
    {{- else }}
      {{- range $.Values.ray.workerGroups }}
        {{- if .disruptionBudget }}
          {{- $_ := set $object.metadata "name" (printf "%s-%s" (include "aviary.name" $) .groupName) }}
          {{- $_ := set $object.spec.selector.matchLabels "ray.io/group" .groupName }}
          {{- include "aviary.print" (list $ $object) }}
        {{- end }}
      {{- end }}
    {{- end }}
  {{- end }}
{{- end }}
{{- end }}

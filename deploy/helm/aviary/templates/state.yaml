{{- range (include "aviary.base" . | fromYaml).objects }}
{{- if eq .kind "PersistentVolumeClaim" }}
  {{- $_ := set .metadata "annotations" (dict "helm.sh/resource-policy" "keep") }}
  {{- $_ := set .spec "accessModes" (list $.Values.state.accessMode) }}
  {{- $_ := set .spec.resources.requests "storage" $.Values.state.size }}
  {{- if $.Values.state.storageClassName }}{{ $_ := set .spec "storageClassName" $.Values.state.storageClassName }}{{ end }}
  {{- include "aviary.print" (list $ .) }}
{{- end }}
{{- end }}

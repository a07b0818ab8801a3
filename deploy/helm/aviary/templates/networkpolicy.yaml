{{- $values := .Values.networkPolicy }}
{{- if $values.enabled }}
{{- if and .Values.ingress.enabled (not (or $values.clientNamespaces $values.clients)) }}
  {{- fail "The NetworkPolicy would turn the Ingress controller away. Add its namespace to networkPolicy.clientNamespaces." }}
{{- end }}
{{- $policy := last (include "aviary.base" . | fromYaml).objects }}
{{- $api := first $policy.spec.ingress }}
{{- range $values.clientNamespaces }}
  {{- $_ := set $api "from" (append $api.from (dict "namespaceSelector" (dict "matchLabels" (dict "kubernetes.io/metadata.name" .)))) }}
{{- end }}
{{- $_ := set $api "from" (concat $api.from $values.clients) }}
{{- if eq .Values.mode "standalone" }}{{ $_ := set $policy.spec "ingress" (list $api) }}{{ end }}
{{- include "aviary.print" (list . $policy) }}
{{- end }}

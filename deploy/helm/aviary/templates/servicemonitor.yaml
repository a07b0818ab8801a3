{{- with .Values.serviceMonitor }}
{{- if .enabled }}
apiVersion: monitoring.coreos.com/v1
kind: ServiceMonitor
metadata:
  name: {{ include "aviary.name" $ | quote }}
  namespace: {{ include "aviary.namespace" $ | quote }}
  labels:
    {{- merge (include "aviary.labels" $ | fromYaml) .labels | toYaml | nindent 4 }}
spec:
  selector:
    matchLabels:
      {{- include "aviary.labels" $ | nindent 6 }}
  endpoints:
    - port: serve
      interval: {{ .interval }}
      authorization:
        credentials: {{ .keySecret | default (dict "name" (include "aviary.credentials" $) "key" "AVIARY_ADMIN_READ_KEY") | toJson }}
      {{- if $.Values.secrets.tls }}
      scheme: https
      tlsConfig: {{ toJson .tlsConfig }}
      {{- end }}
      relabelings:
        - {targetLabel: job, replacement: aviary} # As in the shipped alerts.
        {{- if eq $.Values.mode "ray" }}
        # Every pod gives the whole service's totals, so these fold them into one target.
        - targetLabel: __address__
          replacement: {{ include "aviary.service" $ }}.{{ include "aviary.namespace" $ }}.svc:8000
        - {action: labeldrop, regex: pod|container|service}
        {{- end }}
{{- end }}
{{- end }}

{{- if .Values.serviceAccount.create }}
apiVersion: v1
kind: ServiceAccount
metadata:
  name: {{ include "aviary.serviceAccount" . | quote }}
  namespace: {{ include "aviary.namespace" . | quote }}
  labels:
    {{- include "aviary.labels" . | nindent 4 }}
  annotations: {{ toJson .Values.serviceAccount.annotations }}
{{- end }}

{{- with .Values.ingress }}
{{- if .enabled }}
{{- /* ingress-nginx would refuse bodies over 1 MB, and end an answer that takes over a minute. */}}
{{- $annotations := dict
  "nginx.ingress.kubernetes.io/proxy-body-size" "210m"
  "nginx.ingress.kubernetes.io/proxy-read-timeout" "600"
  "nginx.ingress.kubernetes.io/backend-protocol" (ternary "HTTPS" "HTTP" (not (empty $.Values.secrets.tls)))
}}
apiVersion: networking.k8s.io/v1
kind: Ingress
metadata:
  {{- include "aviary.metadata" $ | nindent 2 }}
  annotations:
    {{- mergeOverwrite $annotations .annotations | toYaml | nindent 4 }}
spec:
  {{- with .className }}
  ingressClassName: {{ quote . }}
  {{- end }}
  {{- if .tlsSecret }}
  tls:
    - hosts: [{{ required "ingress.tlsSecret needs ingress.host." .host | quote }}]
      secretName: {{ quote .tlsSecret }}
  {{- end }}
  rules:
    - host: {{ quote .host }}
      http:
        paths:
          - path: /
            pathType: Prefix
            backend:
              service:
                name: {{ include "aviary.service" $ }}
                port: {number: 8000}
{{- end }}
{{- end }}

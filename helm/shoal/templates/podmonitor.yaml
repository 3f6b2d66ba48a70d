{{- with .Values.monitoring.podMonitor }}
{{- if .enabled }}
apiVersion: monitoring.coreos.com/v1
kind: PodMonitor
metadata:
  {{- include "shoal.metadata" (dict "root" $ "labels" .labels) | nindent 2 }}
spec:
  {{- /* Each gateway gives its own part. Any proxy gives the whole, and the head always has one. */}}
  {{- $direct := (include "shoal.layout" $ | fromYaml).direct }}
  selector:
    matchLabels:
      {{- include "shoal.selectorLabels" $ | nindent 6 }}
      shoal/role: {{ $direct | ternary "gateway" "head" }}
  podMetricsEndpoints:
    - port: {{ $direct | ternary "serve" "serve-http" }}
      path: /metrics
      {{- if $direct }}
      params:
        part: ["true"]
      {{- end }}
      interval: {{ .interval | quote }}
      {{- if $.Values.secrets.metricsKey.name }}
      authorization:
        credentials:
          {{- toYaml $.Values.secrets.metricsKey | nindent 10 }}
      {{- end }}
{{- end }}
{{- end }}

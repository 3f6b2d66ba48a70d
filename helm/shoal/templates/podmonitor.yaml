{{- with .Values.monitoring.podMonitor }}
{{- if .enabled }}
apiVersion: monitoring.coreos.com/v1
kind: PodMonitor
metadata:
  {{- include "shoal.metadata" (dict "root" $ "labels" .labels) | nindent 2 }}
spec:
  {{- /* Any proxy gives the whole cluster's series, so one is scraped: the head always has one. */}}
  selector:
    matchLabels:
      {{- include "shoal.selectorLabels" $ | nindent 6 }}
      shoal/role: head
  podMetricsEndpoints:
    - port: serve-http
      path: /metrics
      interval: {{ .interval | quote }}
      {{- if $.Values.secrets.metricsKey.name }}
      authorization:
        credentials:
          {{- toYaml $.Values.secrets.metricsKey | nindent 10 }}
      {{- end }}
{{- end }}
{{- end }}

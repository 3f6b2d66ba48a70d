{{- with .Values.monitoring.alerts }}
{{- if .enabled }}
{{- $job := include "shoal.scrapeJob" $ }}
{{- $rules := $.Files.Get "files/alerts.yaml"
  | replace "$job" $job
  | replace "$min_replicas" (toString (include "shoal.layout" $ | fromYaml).minReplicas)
  | replace "$first_token_s" (toString .timeToFirstTokenSeconds)
  | fromYamlArray
}}
{{- range $rule := $rules }}
{{- $_ := set $rule.labels "namespace" $.Release.Namespace }}
{{- $_ = set $rule.labels "job" $job }}
{{- with $.Values.monitoring.alerts.runbookUrl }}
{{- $_ = set $rule.annotations "runbook_url" (printf "%s#%s" . (lower $rule.alert)) }}
{{- end }}
{{- end }}
apiVersion: monitoring.coreos.com/v1
kind: PrometheusRule
metadata:
  {{- include "shoal.metadata" (dict "root" $ "labels" .labels) | nindent 2 }}
spec:
  groups:
    - name: shoal
      rules:
        {{- toYaml $rules | nindent 8 }}
{{- end }}
{{- end }}

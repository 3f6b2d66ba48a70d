{{- with .Values.monitoring.alerts }}
{{- if .enabled }}
{{- $job := include "shoal.scrapeJob" $ }}
{{- $templates := $.Files.Get "files/alerts.yaml"
  | replace "$job" $job
  | replace "$first_token_s" (toString .timeToFirstTokenSeconds)
  | fromYamlArray
}}
{{- $rules := list }}
{{- range $template := $templates }}
{{- if not (contains "$model_series" $template.expr) }}
{{- $rules = append $rules $template }}
{{- else if or $.Values.config.models (ne $template.alert "ShoalModelFailed") }}
{{- range $model := (include "shoal.models" $ | fromYaml).models }}
{{- $rule := deepCopy $template }}
{{- $series := printf "job=%q" $job }}
{{- $served := $job }}
{{- if $.Values.config.models }}
{{- $series = printf "%s, model=%q" $series $model.name }}
{{- $served = printf "%s in %s" $model.name $job }}
{{- $_ := set $rule.labels "model" $model.name }}
{{- end }}
{{- $least := (include "shoal.forModel" (dict "root" $ "model" $model "template" "shoal.layout") | fromYaml).minReplicas | toString }}
{{- $_ := set $rule "expr" ($rule.expr | replace "$min_replicas" $least | replace "$model_series" $series) }}
{{- $_ = set $rule.annotations "summary" ($rule.annotations.summary | replace "$min_replicas" $least | replace "$served" $served) }}
{{- $rules = append $rules $rule }}
{{- end }}
{{- end }}
{{- end }}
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

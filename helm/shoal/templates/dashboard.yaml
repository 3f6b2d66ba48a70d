{{- if .Values.monitoring.dashboard.enabled }}
{{- $job := include "shoal.scrapeJob" . }}
{{- $dashboard := .Files.Get "files/dashboard.yaml" | fromYaml }}
{{- $source := dict "type" "prometheus" "uid" "${datasource}" }}
{{- $panels := list }}
{{- $isList := not (empty .Values.config.models) }}
{{- range $index, $panel := concat ($isList | ternary $dashboard.modelPanels list) $dashboard.panels }}
{{- $targets := list }}
{{- range $legend, $query := $panel.queries }}
{{- if and $isList (not (contains "shoal_open_requests" $query)) }}
{{- $query = replace `job="$job"` `job="$job", model=~"$model"` $query }}
{{- end }}
{{- $targets = append $targets (dict "refId" (printf "%c" (add 65 (len $targets))) "expr" $query "legendFormat" $legend "datasource" $source) }}
{{- end }}
{{- $panels = append $panels (dict
  "id" (add1 $index) "type" "timeseries" "title" $panel.title "datasource" $source "targets" $targets
  "gridPos" (dict "x" (mul 8 (mod $index 3)) "y" (mul 8 (div $index 3)) "w" 8 "h" 8)
  "fieldConfig" (dict "defaults" (dict "unit" $panel.unit "min" 0) "overrides" list)
) }}
{{- end }}
{{- $_ := set $dashboard "panels" $panels }}
{{- $_ = set $dashboard "uid" (print "shoal-" (sha256sum $job | trunc 12)) }}
{{- $_ = set $dashboard "title" (printf "Shoal (%s)" $job) }}
{{- $_ = set (last $dashboard.templating.list) "current" (dict "text" $job "value" $job) }}
{{- if $isList }}
{{- $_ = set $dashboard.templating "list" (append $dashboard.templating.list $dashboard.modelVariable) }}
{{- end }}
{{- $dashboard = omit $dashboard "modelVariable" "modelPanels" }}
apiVersion: v1
kind: ConfigMap
metadata:
  {{- include "shoal.metadata" (dict "root" . "suffix" "-dashboard" "labels" .Values.monitoring.dashboard.labels) | nindent 2 }}
data:
  {{ replace "/" "-" $job }}.json: |
    {{- toPrettyJson $dashboard | nindent 4 }}
{{- end }}

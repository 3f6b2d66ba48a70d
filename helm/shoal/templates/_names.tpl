{{/* KubeRay takes a DNS-1035 label of at most 47 characters. A checksum keeps cut names apart. */}}
{{- define "shoal.fullname" -}}
{{- $release := .Release.Name }}
{{- $given := .Values.fullnameOverride | default (contains "shoal" $release | ternary $release (print $release "-shoal")) }}
{{- $name := replace "." "-" $given }}
{{- if not (regexMatch "^[a-z]" $name) }}
{{- $name = print "shoal-" (trimSuffix "-shoal" $name) }}
{{- end }}
{{- if or (gt (len $name) 47) (contains "." $given) }}
{{- $name = printf "%s-%s" (trunc 40 $name | trimAll "-") (include "shoal.checksum" $given) }}
{{- end }}
{{- $name }}
{{- end }}

{{- define "shoal.checksum" -}}
{{ toJson . | sha256sum | trunc 6 }}
{{- end }}

{{/* Pods must not set app.kubernetes.io/name: KubeRay's head Service selects on its own value. */}}
{{- define "shoal.selectorLabels" -}}
shoal/service: {{ include "shoal.fullname" . | quote }}
{{- end }}

{{- define "shoal.labels" -}}
app.kubernetes.io/name: shoal
app.kubernetes.io/instance: {{ .Release.Name | quote }}
app.kubernetes.io/version: {{ .Chart.AppVersion | quote }}
app.kubernetes.io/managed-by: {{ .Release.Service }}
helm.sh/chart: {{ printf "%s-%s" .Chart.Name .Chart.Version | replace "+" "_" }}
{{ include "shoal.selectorLabels" . }}
{{- end }}

{{/* Takes the root context, a suffix for the name, and more labels. */}}
{{- define "shoal.metadata" -}}
name: {{ print (include "shoal.fullname" .root) (.suffix | default "") | quote }}
namespace: {{ .root.Release.Namespace | quote }}
labels:
  {{- merge (dict) (.labels | default dict) (include "shoal.labels" .root | fromYaml) | toYaml | nindent 2 }}
{{- end }}

{{/* The `job` label that Prometheus gives to the PodMonitor's series. */}}
{{- define "shoal.scrapeJob" -}}
{{ .Release.Namespace }}/{{ include "shoal.fullname" . }}
{{- end }}

{{- define "shoal.cacheClaim" -}}
{{- $cache := .Values.modelCache }}
{{- $cache.existingClaim | default ($cache.persistence.enabled | ternary (print (include "shoal.fullname" .) "-cache") "") }}
{{- end }}

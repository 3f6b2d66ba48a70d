{{/* Parts that every pod shares. Each takes the root context and what it names. */}}

{{- define "shoal.image" -}}
{{- $variant := (include "shoal.layout" . | fromYaml).gpus | ternary "cuda" "cpu" }}
{{- $tag := .Values.image.tag | default (printf "%s-%s" .Chart.AppVersion $variant) }}
{{- /* A values file gives 20250101 as a float, which would print with an exponent. */}}
{{- printf "%s:%v" .Values.image.repository (kindIs "string" $tag | ternary $tag (int64 $tag)) }}
{{- end }}

{{/* labels, annotations */}}
{{- define "shoal.podMetadata" -}}
{{- $own := include "shoal.selectorLabels" .root | fromYaml }}
{{- $_ := set $own "app.kubernetes.io/instance" .root.Release.Name -}}
labels:
  {{- merge $own (.labels | default dict) .root.Values.podLabels | toYaml | nindent 2 }}
{{- with merge (dict) .root.Values.podAnnotations (.annotations | default dict) }}
annotations:
  {{- toYaml . | nindent 2 }}
{{- end }}
{{- end }}

{{/* placement (the values of a role), volumes, cache (whether to mount it), apiAccess */}}
{{- define "shoal.podSpec" -}}
{{- $values := .root.Values -}}
restartPolicy: Never
{{- /* Or a Service named shoal would set SHOAL_PORT. */}}
enableServiceLinks: false
automountServiceAccountToken: {{ .apiAccess | default false }}
{{- if and .cache $values.serviceAccountName }}
serviceAccountName: {{ $values.serviceAccountName | quote }}
{{- end }}
securityContext:
  {{- toYaml $values.podSecurityContext | nindent 2 }}
{{- with $values.imagePullSecrets }}
imagePullSecrets:
  {{- toYaml . | nindent 2 }}
{{- end }}
{{- range $key := list "runtimeClassName" "priorityClassName" "nodeSelector" "tolerations" "affinity" "topologySpreadConstraints" }}
{{- with get $.placement $key }}
{{ dict $key . | toYaml }}
{{- end }}
{{- end }}
volumes:
  - name: tmp
    emptyDir: {}
  {{- if .cache }}
  - name: model-cache
    {{- with include "shoal.cacheClaim" .root }}
    persistentVolumeClaim:
      claimName: {{ . | quote }}
    {{- else }}
    emptyDir: {}
    {{- end }}
  {{- end }}
  {{- with concat (.volumes | default list) $values.volumes }}
  {{- toYaml . | nindent 2 }}
  {{- end }}
{{- end }}

{{/* env (a map), secrets (names under .Values.secrets), mounts, cache, resources */}}
{{- define "shoal.container" -}}
{{- $values := .root.Values }}
{{- $variables := dict "hubToken" "HF_TOKEN" "apiKey" "SHOAL_API_KEY" "tenants" "SHOAL_TENANTS" "adminKey" "SHOAL_ADMIN_KEY" "metricsKey" "SHOAL_METRICS_KEY" }}
{{- $plain := merge (dict "XDG_CACHE_HOME" "/tmp/cache") (.env | default dict) }}
{{- if .cache }}
{{- $_ := set $plain "HF_HOME" "/cache/huggingface" }}
{{- end }}
{{- $env := dict }}
{{- range $name, $value := $plain }}
{{- $_ := set $env $name (dict "name" $name "value" (toString $value)) }}
{{- end }}
{{- range .secrets }}
{{- $name := get $variables . }}
{{- $secret := get $values.secrets . }}
{{- if $secret.name }}
{{- $_ := set $env $name (dict "name" $name "valueFrom" (dict "secretKeyRef" $secret)) }}
{{- end }}
{{- end }}
{{- range $values.env }}
{{- $_ := unset $env .name }}
{{- end -}}
image: {{ include "shoal.image" .root | quote }}
imagePullPolicy: {{ $values.image.pullPolicy }}
securityContext:
  {{- toYaml $values.securityContext | nindent 2 }}
resources:
  {{- .resources | default (dict "requests" (dict "cpu" "100m" "memory" "256Mi") "limits" (dict "memory" "256Mi")) | toYaml | nindent 2 }}
env:
  {{- range $env }}
  - {{ toYaml . | indent 4 | trim }}
  {{- end }}
  {{- with $values.env }}
  {{- toYaml . | nindent 2 }}
  {{- end }}
volumeMounts:
  - name: tmp
    mountPath: /tmp
  {{- if .cache }}
  - name: model-cache
    mountPath: /cache
  {{- end }}
  {{- with concat (.mounts | default list) $values.volumeMounts }}
  {{- toYaml . | nindent 2 }}
  {{- end }}
{{- end }}

{{/* A command that runs a script from files/: script, arguments */}}
{{- define "shoal.script" -}}
command:
  - python
  - -c
  - |
    {{- .root.Files.Get (print "files/" .script) | trim | nindent 4 }}
  {{- range .arguments }}
  - {{ toString . | quote }}
  {{- end }}
{{- end }}

{{/* suffix, template. A Job cannot be changed, so a changed one gets a new name. */}}
{{- define "shoal.job" -}}
apiVersion: batch/v1
kind: Job
metadata:
  {{- include "shoal.metadata" (dict "root" .root "suffix" (printf "-%s-%s" .suffix (include "shoal.checksum" .template))) | nindent 2 }}
spec:
  template:
    {{- .template | nindent 4 }}
{{- end }}

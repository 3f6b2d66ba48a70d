{{- define "shoal.prefetchPod" -}}
{{- $models := list }}
{{- range (include "shoal.models" . | fromYaml).models }}
{{- $models = append $models (pick .config "model" "revision" "trust_remote_code" "hf_overrides" "tokenizer" "assistant_models" "draft_head" "speculation" "adapters" "images" | toJson) }}
{{- end -}}
metadata:
  {{- include "shoal.podMetadata" (dict "root" .) | nindent 2 }}
spec:
  {{- include "shoal.podSpec" (dict "root" . "placement" (pick .Values.gateway "nodeSelector" "tolerations") "cache" true) | nindent 2 }}
  containers:
    - name: prefetch
      {{- include "shoal.container" (dict "root" . "cache" true "secrets" (list "hubToken") "resources" .Values.modelCache.prefetch.resources) | nindent 6 }}
      {{- include "shoal.script" (dict "root" . "script" "prefetch.py" "arguments" $models) | nindent 6 }}
{{- end }}

{{- with .Values.modelCache }}
{{- if and .persistence.enabled (not .existingClaim) }}
apiVersion: v1
kind: PersistentVolumeClaim
metadata:
  {{- include "shoal.metadata" (dict "root" $ "suffix" "-cache") | nindent 2 }}
  annotations:
    helm.sh/resource-policy: keep
spec:
  accessModes: {{ toJson .persistence.accessModes }}
  {{- with .persistence.storageClassName }}
  storageClassName: {{ . | quote }}
  {{- end }}
  resources:
    requests:
      storage: {{ .persistence.size | quote }}
{{- end }}
{{- if .prefetch.enabled }}
---
{{ include "shoal.job" (dict "root" $ "suffix" "prefetch" "template" (include "shoal.prefetchPod" $)) }}
{{- end }}
{{- end }}

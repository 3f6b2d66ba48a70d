{{- $layout := include "shoal.layout" . | fromYaml -}}
apiVersion: v1
kind: Pod
metadata:
  name: {{ include "shoal.fullname" . }}-test
  namespace: {{ .Release.Namespace | quote }}
  {{- include "shoal.podMetadata" (dict "root" . "annotations" (dict "helm.sh/hook" "test" "helm.sh/hook-delete-policy" "before-hook-creation")) | nindent 2 }}
spec:
  {{- include "shoal.podSpec" (dict "root" . "placement" (pick .Values.gateway "nodeSelector" "tolerations")) | nindent 2 }}
  containers:
    - name: test
      {{- include "shoal.container" (dict "root" . "secrets" (list "apiKey" "tenants")) | nindent 6 }}
      {{- include "shoal.script" (dict "root" . "script" "smoke_test.py" "arguments" (list (include "shoal.fullname" .) $layout.httpPort $layout.grpcPort)) | nindent 6 }}

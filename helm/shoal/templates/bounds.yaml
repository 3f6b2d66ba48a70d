{{- define "shoal.boundsPod" -}}
{{- $layout := include "shoal.layout" . | fromYaml }}
{{- $selector := print "shoal/service=" (include "shoal.fullname" .) }}
{{- /* A cluster that is being replaced keeps its bounds, as it keeps its Serve config. */}}
{{- if eq .Values.upgrade.strategy "NewCluster" }}
{{- $selector = print $selector ",shoal/pods=" (include "shoal.podsChecksum" .) }}
{{- end }}
{{- $bounds := dict "gateway" (list $layout.gateways $layout.gateways) }}
{{- range (include "shoal.workerGroups" . | fromYaml).groups }}
{{- $_ := set $bounds .name (list .least .most) }}
{{- end -}}
metadata:
  {{- include "shoal.podMetadata" (dict "root" .) | nindent 2 }}
spec:
  serviceAccountName: {{ include "shoal.fullname" . }}-bounds
  {{- include "shoal.podSpec" (dict "root" . "placement" (pick .Values.head "nodeSelector" "tolerations") "apiAccess" true) | nindent 2 }}
  containers:
    - name: bounds
      {{- include "shoal.container" (dict "root" .) | nindent 6 }}
      {{- include "shoal.script" (dict "root" . "script" "sync_bounds.py" "arguments" (list "/var/run/secrets/kubernetes.io/serviceaccount" $selector (toJson $bounds))) | nindent 6 }}
{{- end }}

{{- if .Values.autoscaler.syncBounds }}
{{- $metadata := include "shoal.metadata" (dict "root" . "suffix" "-bounds") }}
apiVersion: v1
kind: ServiceAccount
metadata:
  {{- $metadata | nindent 2 }}
---
apiVersion: rbac.authorization.k8s.io/v1
kind: Role
metadata:
  {{- $metadata | nindent 2 }}
rules:
  - apiGroups: [ray.io]
    resources: [rayclusters]
    verbs: [list, patch]
---
apiVersion: rbac.authorization.k8s.io/v1
kind: RoleBinding
metadata:
  {{- $metadata | nindent 2 }}
roleRef:
  apiGroup: rbac.authorization.k8s.io
  kind: Role
  name: {{ include "shoal.fullname" . }}-bounds
subjects:
  - kind: ServiceAccount
    name: {{ include "shoal.fullname" . }}-bounds
    namespace: {{ .Release.Namespace | quote }}
---
{{ include "shoal.job" (dict "root" . "suffix" "bounds" "template" (include "shoal.boundsPod" .)) }}
{{- end }}

{{- if .Values.podDisruptionBudget.enabled }}
{{- $layout := include "shoal.layout" . | fromYaml }}
{{- $counts := dict "gateway" $layout.gateways }}
{{- range (include "shoal.workerGroups" . | fromYaml).groups }}
{{- /* One replica is lost with any of its pods, so a budget would protect nothing. */}}
{{- $_ := set $counts .name (gt .minReplicas 1.0 | ternary .least 0.0) }}
{{- end }}
{{- range $role, $pods := $counts }}
{{- if gt $pods 1.0 }}
---
apiVersion: policy/v1
kind: PodDisruptionBudget
metadata:
  {{- include "shoal.metadata" (dict "root" $ "suffix" (print "-" $role)) | nindent 2 }}
spec:
  {{- /* maxUnavailable needs an owner with a scale subresource, which a RayCluster lacks. */}}
  minAvailable: {{ sub $pods 1 }}
  unhealthyPodEvictionPolicy: AlwaysAllow
  selector:
    matchLabels:
      {{- include "shoal.selectorLabels" $ | nindent 6 }}
      shoal/{{ has $role (list "gateway" "worker") | ternary "role" "group" }}: {{ $role }}
{{- end }}
{{- end }}
{{- end }}

{{- if .Values.podDisruptionBudget.enabled }}
{{- $layout := include "shoal.layout" . | fromYaml }}
{{- /* One replica is lost with any of its pods, so a budget would protect nothing. */}}
{{- $workers := gt $layout.minReplicas 1.0 | ternary $layout.minWorkers 0.0 }}
{{- range $role, $pods := dict "gateway" $layout.gateways "worker" $workers }}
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
      shoal/role: {{ $role }}
{{- end }}
{{- end }}
{{- end }}

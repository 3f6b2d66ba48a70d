{{- define "shoal.rayPodSelector" -}}
matchLabels:
  {{- include "shoal.selectorLabels" . | nindent 2 }}
matchExpressions:
  - {key: shoal/role, operator: Exists}
{{- end }}

{{- if .Values.networkPolicy.enabled }}
apiVersion: networking.k8s.io/v1
kind: NetworkPolicy
metadata:
  {{- include "shoal.metadata" (dict "root" .) | nindent 2 }}
spec:
  podSelector:
    {{- include "shoal.rayPodSelector" . | nindent 4 }}
  policyTypes: [Ingress]
  ingress:
    {{- /* Ray, NCCL and the token channel choose their ports as they start. */}}
    - from:
        - podSelector:
            {{- include "shoal.rayPodSelector" . | nindent 12 }}
    {{- /* By name, so that a cluster which is being replaced keeps its old numbers. */}}
    - ports:
        - port: serve
        - port: serve-http
        - port: serve-grpc
      {{- with .Values.networkPolicy.clients }}
      from:
        {{- toYaml . | nindent 8 }}
        {{- /* For `helm test`. */}}
        - podSelector:
            matchLabels:
              {{- include "shoal.selectorLabels" $ | nindent 14 }}
      {{- end }}
    {{- with .Values.networkPolicy.operator }}
    - ports:
        - port: 8265
      from:
        {{- toYaml . | nindent 8 }}
    {{- end }}
{{- end }}

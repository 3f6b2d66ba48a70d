{{- with .Values.gatewayApi }}
{{- if .enabled }}
{{- if not .parentRefs }}
{{- fail "gatewayApi needs parentRefs, which name the Gateway to attach to" }}
{{- end }}
{{- if and .grpc.hostnames (not .http.hostnames) }}
{{- fail "gatewayApi.http.hostnames must be set too, or the HTTPRoute claims gRPC's hostnames" }}
{{- end }}
{{- $layout := include "shoal.layout" $ | fromYaml }}
apiVersion: gateway.networking.k8s.io/v1
kind: HTTPRoute
metadata:
  {{- include "shoal.metadata" (dict "root" $) | nindent 2 }}
spec:
  parentRefs:
    {{- toYaml .parentRefs | nindent 4 }}
  {{- with .http.hostnames }}
  hostnames: {{ toJson . }}
  {{- end }}
  rules:
    - backendRefs:
        - name: {{ include "shoal.fullname" $ | quote }}
          port: {{ $layout.httpPort }}
      {{- /* No limit. Envoy's default would cut every stream at 15 s. */}}
      timeouts:
        request: 0s
{{- if .grpc.hostnames }}
---
apiVersion: gateway.networking.k8s.io/v1
kind: GRPCRoute
metadata:
  {{- include "shoal.metadata" (dict "root" $) | nindent 2 }}
spec:
  parentRefs:
    {{- toYaml .parentRefs | nindent 4 }}
  hostnames: {{ toJson .grpc.hostnames }}
  rules:
    - backendRefs:
        - name: {{ include "shoal.fullname" $ | quote }}
          port: {{ $layout.grpcPort }}
{{- end }}
{{- end }}
{{- end }}

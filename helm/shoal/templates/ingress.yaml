{{- if .Values.ingress.enabled }}
{{- if not (or .Values.ingress.http.host .Values.ingress.grpc.host) }}
{{- fail "ingress needs a host: set ingress.http.host, ingress.grpc.host or both" }}
{{- end }}
{{- if eq .Values.ingress.http.host .Values.ingress.grpc.host }}
{{- fail "ingress.http.host and ingress.grpc.host must differ" }}
{{- end }}
{{- /* Controllers choose the backend's protocol by annotation, so each needs its own Ingress. */}}
{{- range $protocol, $route := pick .Values.ingress "http" "grpc" }}
{{- if $route.host }}
---
apiVersion: networking.k8s.io/v1
kind: Ingress
metadata:
  {{- include "shoal.metadata" (dict "root" $ "suffix" (print "-" $protocol)) | nindent 2 }}
  {{- $defaults := dict }}
  {{- if eq $.Values.ingress.className "nginx" }}
  {{- range $name, $value := dict "backend-protocol" (upper $protocol) "proxy-buffering" "off" "proxy-read-timeout" "3600" "proxy-body-size" (include "shoal.maxBodyBytes" $) }}
  {{- $_ := set $defaults (print "nginx.ingress.kubernetes.io/" $name) $value }}
  {{- end }}
  {{- end }}
  {{- with merge (dict) $route.annotations $defaults }}
  annotations:
    {{- toYaml . | nindent 4 }}
  {{- end }}
spec:
  {{- with $.Values.ingress.className }}
  ingressClassName: {{ . | quote }}
  {{- end }}
  {{- with $route.tlsSecretName }}
  tls:
    - hosts: [{{ $route.host | quote }}]
      secretName: {{ . | quote }}
  {{- end }}
  rules:
    - host: {{ $route.host | quote }}
      http:
        paths:
          - path: /
            pathType: Prefix
            backend:
              service:
                name: {{ include "shoal.fullname" $ | quote }}
                port:
                  name: serve-{{ $protocol }}
{{- end }}
{{- end }}
{{- end }}

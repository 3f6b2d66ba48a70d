{{- include "shoal.validate" . }}
{{- $layout := include "shoal.layout" . | fromYaml -}}
apiVersion: ray.io/v1
kind: RayService
metadata:
  {{- /* KubeRay copies these labels to each RayCluster, where the bounds Job looks for them. */}}
  {{- include "shoal.metadata" (dict "root" . "labels" (dict "shoal/pods" (include "shoal.podsChecksum" .))) | nindent 2 }}
spec:
  upgradeStrategy:
    type: {{ .Values.upgrade.strategy }}
  rayClusterDeletionDelaySeconds: {{ $layout.graceSeconds }}
  excludeHeadPodFromServeSvc: true
  serveService:
    metadata:
      {{- include "shoal.metadata" (dict "root" .) | nindent 6 }}
      {{- with .Values.service.annotations }}
      annotations:
        {{- toYaml . | nindent 8 }}
      {{- end }}
    spec:
      type: {{ .Values.service.type }}
      ports:
        - name: serve-http
          port: {{ $layout.httpPort }}
          targetPort: serve
          appProtocol: http
        - name: serve-grpc
          port: {{ $layout.grpcPort }}
          targetPort: serve-grpc
          appProtocol: kubernetes.io/h2c
  serveConfigV2: |
    {{- include "shoal.serveConfig" . | nindent 4 }}
  rayClusterConfig:
    {{- include "shoal.clusterOptions" . | nindent 4 }}
    headGroupSpec:
      {{- include "shoal.headGroup" . | nindent 6 }}
    workerGroupSpecs:
      {{- range (include "shoal.workerGroups" . | fromYaml).groups }}
      - groupName: {{ .name }}
        replicas: {{ .first }}
        minReplicas: {{ .least }}
        maxReplicas: {{ .most }}
        {{- include "shoal.forModel" (dict "root" $ "model" .model "template" "shoal.workerGroup") | nindent 8 }}
      {{- end }}
      - groupName: gateway
        replicas: {{ $layout.gateways }}
        minReplicas: {{ $layout.gateways }}
        maxReplicas: {{ $layout.gateways }}
        {{- include "shoal.gatewayGroup" . | nindent 8 }}

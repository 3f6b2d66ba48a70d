{{/* The Serve config. It holds no secret: the builder takes the keys from the pod's environment. */}}
{{- define "shoal.serveConfig" -}}
{{- $layout := include "shoal.layout" . | fromYaml }}
{{- $args := deepCopy .Values.config }}
{{- $_ := set $args "device" ($layout.gpus | ternary "cuda" "cpu") }}
{{- $entries := list }}
{{- range $index, $model := (include "shoal.models" . | fromYaml).models }}
{{- $entry := $args }}
{{- if $args.models }}
{{- $entry = index $args.models $index }}
{{- $entry = kindIs "string" $entry | ternary (dict "model" $entry) $entry }}
{{- $entries = append $entries $entry }}
{{- include "shoal.readAllDecimals" $entry }}
{{- end }}
{{- $own := include "shoal.forModel" (dict "root" $ "model" $model "template" "shoal.layout") | fromYaml }}
{{- $_ = set $entry "device" ($own.gpus | ternary "cuda" "cpu") }}
{{- $_ = set $entry "rank_resources" (include "shoal.forModel" (dict "root" $ "model" $model "template" "shoal.rankResources") | fromYaml) }}
{{- $_ = set $entry "ranks_per_node" $own.ranksPerPod }}
{{- end }}
{{- if $entries }}
{{- $args = set (omit $args "model") "models" $entries }}
{{- end }}
{{- include "shoal.readAllDecimals" $args }}
{{- if $layout.direct }}
{{- $_ = set $args "ingress" "direct" }}
{{- $_ = set $args "host" $layout.host -}}
proxy_location: Disabled
{{- else -}}
proxy_location: EveryNode
http_options:
  host: {{ $layout.host | quote }}
  port: {{ $layout.httpPort }}
grpc_options:
  port: {{ $layout.grpcPort }}
  grpc_servicer_functions:
    - shoal.protos.generation_pb2_grpc.add_GenerationServiceServicer_to_server
    - grpc_health.v1.health_pb2_grpc.add_HealthServicer_to_server
{{- end }}
logging_config:
  enable_access_log: false
applications:
  - name: shoal
    route_prefix: {{ $layout.direct | ternary "null" "/" }}
    import_path: shoal.cluster.app:build_app
    args:
      {{- toYaml $args | nindent 6 }}
    deployments:
      - name: gateway
        ray_actor_options:
          num_cpus: 0
          memory: {{ include "shoal.gatewayMemory" . }}
          label_selector:
            shoal/role: "!in(head,worker)"
{{- end }}

{{- define "shoal.readAllDecimals" -}}
{{- $args := . }}
{{- /* `--set` reads 0.7 as text, which an option would refuse. */}}
{{- if kindIs "map" $args.generation_defaults }}
{{- range $name, $value := $args.generation_defaults }}
{{- if and (kindIs "string" $value) (not (hasPrefix "stop" $name)) (regexMatch `^-?\d*\.\d+$` (toString $value)) }}
{{- $_ := set $args.generation_defaults $name (float64 $value) }}
{{- end }}
{{- end }}
{{- end }}
{{- include "shoal.readDecimals" ($args.hf_overrides | default dict) }}
{{- include "shoal.readDecimals" ($args.image_processor | default dict) }}
{{- end }}

{{/* Turns the decimals that `--set` left as text into numbers, in place and at any depth. */}}
{{- define "shoal.readDecimals" -}}
{{- range $name, $value := . }}
{{- if kindIs "map" $value }}
{{- include "shoal.readDecimals" $value }}
{{- else if and (kindIs "string" $value) (regexMatch `^-?(\d*\.\d+|[\d.]+[eE][-+]?\d+)$` (toString $value)) }}
{{- $_ := set $ $name (float64 $value) }}
{{- end }}
{{- end }}
{{- end }}

{{/* A gateway reserves all the logical memory that its pod declares, so that each has its own pod. */}}
{{- define "shoal.gatewayMemory" -}}
268435456
{{- end }}

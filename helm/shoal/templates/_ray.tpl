{{/* One of Ray's groups of pods: root, role, params (for `ray start`), resources, placement, labels */}}
{{- define "shoal.rayGroup" -}}
{{- $values := .root.Values }}
{{- $layout := include "shoal.layout" .root | fromYaml }}
{{- $isHead := eq .role "head" }}
{{- $role := dict "shoal/role" .role }}
{{- /* KubeRay ignores a change of tolerations, and would swap a model in place, with an outage. */}}
{{- $served := $values.config.model }}
{{- with .root.listed | default $values.config.models }}
{{- $served = list }}
{{- range . }}
{{- $served = append $served (pick (kindIs "string" . | ternary (dict "model" .) .) "model" "revision" "served_model_name") }}
{{- end }}
{{- end }}
{{- $annotations := dict "shoal/checksum" (include "shoal.checksum" (list $served $values.config.revision $layout.host .placement.tolerations)) }}
{{- if and $isHead (not $values.gcsFaultTolerance.enabled) }}
{{- $_ := set $annotations "cluster-autoscaler.kubernetes.io/safe-to-evict" "false" }}
{{- $_ = set $annotations "karpenter.sh/do-not-disrupt" "true" }}
{{- end }}
{{- $shm := dict "medium" "Memory" "sizeLimit" (.placement.sharedMemory | default "512Mi") -}}
labels:
  {{- toYaml $role | nindent 2 }}
rayStartParams:
  {{- /* Tokens do not pass through the object store, which by default takes 30% of memory. */}}
  {{- merge .params (dict "num-cpus" "0" "num-gpus" "0" "object-store-memory" "134217728") | toYaml | nindent 2 }}
template:
  metadata:
    {{- include "shoal.podMetadata" (dict "root" .root "labels" (merge (dict) $role (.labels | default dict)) "annotations" $annotations) | nindent 4 }}
  spec:
    terminationGracePeriodSeconds: {{ $layout.graceSeconds }}
    {{- include "shoal.podSpec" (dict
      "root" .root "placement" .placement "cache" (not $isHead) "apiAccess" $isHead
      "volumes" (list (dict "name" "shared-mem" "emptyDir" $shm))
    ) | nindent 4 }}
    containers:
      - name: {{ .role }}
        {{- /* Serve may run the builder, which reads the keys, on any node. */}}
        {{- include "shoal.container" (dict
          "root" .root "resources" .resources "cache" (not $isHead)
          "env" (include "shoal.rayEnv" . | fromYaml)
          "secrets" (concat (list "apiKey" "tenants" "adminKey" "metricsKey") ($isHead | ternary list (list "hubToken")))
          "mounts" (list (dict "name" "shared-mem" "mountPath" "/dev/shm"))
        ) | nindent 8 }}
        {{- include "shoal.rayPorts" . | nindent 8 }}
        {{- include "shoal.rayProbes" . | nindent 8 }}
{{- end }}

{{- define "shoal.rayEnv" -}}
RAY_GRACEFUL_SHUTDOWN_DRAIN_TIMEOUT_S: {{ (include "shoal.layout" .root | fromYaml).nodeDrainSeconds }}
RAY_USAGE_STATS_ENABLED: "0"
RAY_USAGE_STATS_REPORT_URL: ""
{{- if not (include "shoal.layout" .root | fromYaml).direct }}
{{- /* A proxy spreads calls over all gateways, however few connections they arrive on. */}}
RAY_SERVE_PROXY_PREFER_LOCAL_NODE_ROUTING: "0"
{{- /* A proxy holds a whole message before any key is checked, and Ray would allow 2 GiB. */}}
RAY_SERVE_GRPC_MAX_MESSAGE_SIZE: "134217728"
{{- end }}
HF_HUB_DISABLE_TELEMETRY: "1"
{{- if ne .role "head" }}
RAY_LOG_TO_STDERR: "1"
{{- /* Or each of Ray's processes prints pages of statistics every minute. */}}
RAY_BACKEND_LOG_LEVEL: warning
RAY_event_stats_print_interval_ms: "0"
{{- end }}
{{- if eq .role "worker" }}
_SHOAL_LOADED_FILE: /tmp/shoal-loaded
TRITON_HOME: /tmp/cache
{{- /* The KV pool is meant to fill memory, which Ray would take for a reason to kill a replica. */}}
RAY_memory_monitor_refresh_ms: "0"
{{- end }}
{{- end }}

{{/*
KubeRay's Service selects every Ray pod, and has a port for each serve-* port of the head. Those
target names that only gateway pods declare, so that a lost worker pod takes no connection with it.
A head port named plain `serve` would make KubeRay target the number instead.
*/}}
{{- define "shoal.rayPorts" -}}
{{- $layout := include "shoal.layout" .root | fromYaml -}}
ports:
  - {name: metrics, containerPort: 8080}
  {{- if eq .role "head" }}
  - {name: gcs-server, containerPort: 6379}
  - {name: dashboard, containerPort: 8265}
  - {name: serve-http, containerPort: {{ $layout.httpPort }}}
  - {name: serve-grpc, containerPort: {{ $layout.grpcPort }}}
  {{- if not (has 8000.0 (list $layout.httpPort $layout.grpcPort)) }}
  {{- /* Unless the number is taken, KubeRay adds a `serve` port 8000 to the Service. */}}
  - {name: unused, containerPort: 8000}
  {{- end }}
  {{- else if eq .role "gateway" }}
  - {name: serve, containerPort: {{ $layout.httpPort }}}
  - {name: serve-grpc, containerPort: {{ $layout.grpcPort }}}
  {{- end }}
{{- end }}

{{/* Only a worker's readiness waits for the model. The others ask Ray, so no load is too slow for them. */}}
{{- define "shoal.rayProbes" -}}
{{- $ray := dict "path" "/api/healthz" "port" 52365 -}}
startupProbe:
  httpGet: {{ toJson $ray }}
  periodSeconds: 5
  timeoutSeconds: 5
  failureThreshold: 60
livenessProbe:
  httpGet: {{ toJson $ray }}
  periodSeconds: 10
  timeoutSeconds: 10
  failureThreshold: 12
readinessProbe:
  {{- if eq .role "head" }}
  httpGet: {{ toJson $ray }}
  {{- else if eq .role "gateway" }}
  {{- /* Ready before the model is, since KubeRay moves the Service the moment that it has loaded. */}}
  {{- $layout := include "shoal.layout" .root | fromYaml }}
  httpGet: {{ dict "path" ($layout.direct | ternary "/health?queued=true" "/-/healthz") "port" $layout.httpPort | toJson }}
  {{- else }}
  exec:
    {{- /* A rank holds a lock on the file from the end of its load. */}}
    command: [sh, -c, 'flock --nonblock --conflict-exit-code 75 "$_SHOAL_LOADED_FILE" true; test $? = 75']
  {{- end }}
  periodSeconds: {{ eq .role "gateway" | ternary 1 5 }}
  timeoutSeconds: 5
  failureThreshold: 2
{{- end }}

{{- define "shoal.headGroup" -}}
{{- $head := .Values.head }}
{{- include "shoal.rayGroup" (dict "root" . "role" "head" "placement" $head "resources" $head.resources "params" (dict)) }}
{{- end }}

{{- define "shoal.gatewayGroup" -}}
{{- $gateway := deepCopy .Values.gateway }}
{{- if not $gateway.topologySpreadConstraints }}
{{- $labels := set (include "shoal.selectorLabels" . | fromYaml) "shoal/role" "gateway" }}
{{- $_ := set $gateway "topologySpreadConstraints" (list (dict
  "maxSkew" 1 "topologyKey" "kubernetes.io/hostname" "whenUnsatisfiable" "ScheduleAnyway"
  "labelSelector" (dict "matchLabels" $labels)
)) }}
{{- end }}
{{- include "shoal.rayGroup" (dict "root" . "role" "gateway" "placement" $gateway "resources" $gateway.resources "params" (dict "memory" (include "shoal.gatewayMemory" .))) }}
{{- end }}

{{- define "shoal.workerGroup" -}}
{{- $worker := .Values.worker }}
{{- $layout := include "shoal.layout" . | fromYaml }}
{{- $ranks := int $layout.ranksPerPod }}
{{- $cpu := mul $ranks ($layout.gpus | ternary 2 4) }}
{{- $memory := printf "%dGi" (mul $ranks ($layout.gpus | ternary 16 8)) }}
{{- with .model.processes }}
{{- $cpu = add1 . }}
{{- $memory = printf "%dGi" (add 12 (mul 4 .)) }}
{{- end }}
{{- $resources := dict "requests" (dict "cpu" $cpu "memory" $memory) "limits" (dict "memory" $memory) }}
{{- if $worker.resources }}
{{- $resources = deepCopy $worker.resources }}
{{- else if not $layout.gpus }}
{{- /* CPU ranks take their thread count from the limit. */}}
{{- $_ := set $resources.limits "cpu" $cpu }}
{{- end }}
{{- $each := include "shoal.rankResources" . | fromYaml }}
{{- $params := dict "num-cpus" (mulf $each.CPU $ranks | ceil | toString) }}
{{- if $layout.gpus }}
{{- $_ := set $params "num-gpus" (toString $ranks) }}
{{- range list "requests" "limits" }}
{{- $_ = set $resources . (set (get $resources . | default dict) $worker.gpuResourceName $ranks) }}
{{- end }}
{{- end }}
{{- $custom := dict }}
{{- range $name, $amount := omit $each "CPU" "GPU" "memory" }}
{{- $_ := set $custom $name (mulf $amount $ranks | ceil) }}
{{- end }}
{{- if $custom }}
{{- $_ := set $params "resources" (toJson $custom | quote) }}
{{- end }}
{{- include "shoal.rayGroup" (dict "root" . "role" "worker" "placement" $worker "resources" $resources "params" $params "labels" (empty .listed | ternary dict (dict "shoal/group" .model.group))) }}
{{- end }}

{{/* Differs between two clusters of a release, and not when only pod counts change. */}}
{{- define "shoal.podsChecksum" -}}
{{- $groups := list (include "shoal.headGroup" .) (include "shoal.gatewayGroup" .) }}
{{- range (include "shoal.workerGroups" . | fromYaml).groups }}
{{- $groups = append $groups (include "shoal.forModel" (dict "root" $ "model" .model "template" "shoal.workerGroup")) }}
{{- end }}
{{- include "shoal.checksum" (append $groups (include "shoal.clusterOptions" .)) }}
{{- end }}

{{- define "shoal.clusterOptions" -}}
rayVersion: {{ index .Chart.Annotations "shoal/ray-version" | quote }}
authOptions:
  mode: token
  {{- with .Values.secrets.rayToken.name }}
  secretName: {{ . | quote }}
  {{- end }}
enableInTreeAutoscaling: true
autoscalerOptions:
  version: v2
  idleTimeoutSeconds: {{ int .Values.autoscaler.idleTimeoutSeconds }}
  imagePullPolicy: {{ .Values.image.pullPolicy }}
  resources:
    {{- toYaml .Values.autoscaler.resources | nindent 4 }}
  securityContext:
    {{- toYaml .Values.securityContext | nindent 4 }}
  volumeMounts:
    - {name: tmp, mountPath: /tmp}
{{- with .Values.gcsFaultTolerance }}
{{- if .enabled }}
gcsFaultToleranceOptions:
  redisAddress: {{ required "gcsFaultTolerance needs redisAddress, as HOST:PORT" .redisAddress | quote }}
  {{- with .redisUsername }}
  redisUsername:
    value: {{ . | quote }}
  {{- end }}
  {{- if .redisPassword.name }}
  redisPassword:
    valueFrom:
      secretKeyRef:
        {{- toYaml .redisPassword | nindent 8 }}
  {{- end }}
{{- end }}
{{- end }}
{{- end }}

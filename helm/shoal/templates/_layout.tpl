{{/* All that follows from `config`, as YAML. The defaults here are those of Shoal's config. */}}
{{- define "shoal.layout" -}}
{{- $config := .Values.config }}
{{- $ranks := $config.tensor_parallel | default 1 | int }}
{{- $most := $config.ranks_per_node | default .Values.worker.maxRanksPerPod | int }}
{{- $pods := div (add $ranks $most -1) $most }}
{{- $range := $config.replicas | default 1 | toString | nospace | splitList ":" }}
{{- $drain := kindIs "invalid" $config.drain_timeout_s | ternary 60 $config.drain_timeout_s | ceil | int }}
gpus: {{ ne (toString $config.device) "cpu" }}
ranksPerPod: {{ $config.ranks_per_node | empty | ternary (div (add $ranks $pods -1) $pods) (min $ranks $most) }}
minReplicas: {{ first $range | atoi }}
maxReplicas: {{ last $range | atoi }}
podsPerReplica: {{ $pods }}
minWorkers: {{ mul $pods (first $range | atoi) }}
maxWorkers: {{ mul $pods (last $range | atoi) }}
gateways: {{ $config.gateways | default 1 | int }}
host: {{ $config.host | default "0.0.0.0" | quote }}
httpPort: {{ $config.port | default 8000 | int }}
grpcPort: {{ $config.grpc_port | default 9000 | int }}
{{- /*
On SIGTERM Ray drains the node. Serve stops what runs there drain_timeout_s + 10 before Ray's
deadline, which leaves 5 s for the Service to drop the pod.
*/}}
nodeDrainSeconds: {{ add $drain 15 }}
graceSeconds: {{ add $drain 30 }}
{{- end }}

{{/*
What a rank reserves from Ray. Unless told otherwise a worker pod declares one logical CPU and its
ranks divide it, so that no second replica fits, whatever the pod's real CPUs are.
*/}}
{{- define "shoal.rankResources" -}}
{{- $ranks := (include "shoal.layout" . | fromYaml).ranksPerPod }}
{{- $resources := dict "CPU" (divf (div 1000 $ranks) 1000) }}
{{- range $name, $amount := .Values.config.rank_resources }}
{{- $_ := set $resources $name (float64 $amount) }}
{{- end }}
{{- toYaml $resources }}
{{- end }}

{{/* Mistakes that the schema cannot see, or cannot explain. */}}
{{- define "shoal.validate" -}}
{{- $config := .Values.config }}
{{- $layout := include "shoal.layout" . | fromYaml }}
{{- $_ := required "set config.model to a Hub name or a folder" $config.model }}
{{- range $key, $secret := dict "api_key" "apiKey" "admin_key" "adminKey" "metrics_key" "metricsKey" }}
{{- if get $config $key }}
{{- fail (printf "config.%s would be stored and logged in the clear: put it in a Secret, and set secrets.%s.name" $key $secret) }}
{{- end }}
{{- end }}
{{- if or $config.tls_cert $config.tls_key }}
{{- fail "config.tls_cert and config.tls_key do not apply here: end TLS at ingress or gatewayApi" }}
{{- end }}
{{- if $config.ray_address }}
{{- fail "config.ray_address does not apply here: the chart starts its own Ray cluster" }}
{{- end }}
{{- if eq (toString $config.ingress) "direct" }}
{{- fail "config.ingress cannot be direct here: Serve's proxies take the requests" }}
{{- end }}
{{- if or (lt $layout.maxReplicas 1.0) (gt $layout.minReplicas $layout.maxReplicas) }}
{{- fail (printf "config.replicas is %v: write a count of at least 1, or MIN:MAX with MAX at least 1 and at least MIN" $config.replicas) }}
{{- end }}
{{- if ne (list $layout.httpPort $layout.grpcPort 6379.0 8080.0 8265.0 52365.0 | uniq | len) 6 }}
{{- fail "config.port and config.grpc_port must differ from each other, and from Ray's 6379, 8080, 8265 and 52365" }}
{{- end }}
{{- if and .Values.modelCache.prefetch.enabled (not (include "shoal.cacheClaim" .)) }}
{{- fail "modelCache.prefetch needs a claim to fill: set modelCache.existingClaim or modelCache.persistence.enabled" }}
{{- end }}
{{- with .Values.monitoring }}
{{- if and .podMonitor.enabled $.Values.secrets.apiKey.name (not $.Values.secrets.metricsKey.name) }}
{{- fail "with an API key, monitoring.podMonitor needs a key of its own: set secrets.metricsKey.name" }}
{{- end }}
{{- if and .alerts.enabled (not .podMonitor.enabled) }}
{{- fail "monitoring.alerts reads the PodMonitor's series: set monitoring.podMonitor.enabled" }}
{{- end }}
{{- end }}
{{- end }}

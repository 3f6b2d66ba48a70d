{{/* The ranks of one replica, given its config. */}}
{{- define "shoal.ranks" -}}
{{- mul (.tensor_parallel | default 1 | int) (.pipeline_parallel | default 1 | int) }}
{{- end }}

{{/* All that follows from `config`, as YAML. The defaults here are those of Shoal's config. */}}
{{- define "shoal.layout" -}}
{{- $config := .Values.config }}
{{- $ranks := include "shoal.ranks" $config | int }}
{{- $most := $config.ranks_per_node | default .Values.worker.maxRanksPerPod | int }}
{{- /* A stage that fits one pod is not divided between two. */}}
{{- $stage := $config.tensor_parallel | default 1 | int }}
{{- $unit := and (empty $config.ranks_per_node) (le $stage $most) | ternary $stage 1 }}
{{- $units := div $ranks $unit }}
{{- $pods := div (add $units (div $most $unit) -1) (div $most $unit) }}
{{- $range := $config.replicas | default 1 | toString | nospace | splitList ":" }}
{{- $prefill := $config.prefill_replicas | default 0 | toString | nospace | splitList ":" }}
{{- $least := add (first $range | atoi) (first $prefill | atoi) }}
{{- $mostReplicas := add (last $range | atoi) (last $prefill | atoi) }}
{{- $first := add (max (first $range | atoi) 1) (max (first $prefill | atoi) (min (last $prefill | atoi) 1)) }}
{{- $drain := kindIs "invalid" $config.drain_timeout_s | ternary 60 $config.drain_timeout_s | ceil | int }}
gpus: {{ ne (toString $config.device) "cpu" }}
ranksPerPod: {{ $config.ranks_per_node | empty | ternary (mul $unit (div (add $units $pods -1) $pods)) (min $ranks $most) }}
minReplicas: {{ first $range | atoi }}
maxReplicas: {{ last $range | atoi }}
podsPerReplica: {{ $pods }}
minPrefill: {{ first $prefill | atoi }}
maxPrefill: {{ last $prefill | atoi }}
{{- /* Prefill replicas have the others' shape, so both kinds share the pods. */}}
leastOfBoth: {{ $least }}
firstOfBoth: {{ $first }}
mostOfBoth: {{ $mostReplicas }}
minWorkers: {{ mul $pods $least }}
firstWorkers: {{ mul $pods $first }}
maxWorkers: {{ mul $pods $mostReplicas }}
gateways: {{ $config.gateways | default 1 | int }}
direct: {{ ne (toString $config.ingress) "proxy" }}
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
{{- /* Of several models, each runs only in the pods that declare its group's name. */}}
{{- if .listed }}
{{- $_ := set $resources .model.group (float64 .model.part) }}
{{- if eq .model.group "shared-gpu" }}
{{- $_ = set $resources "CPU" (float64 .model.part) }}
{{- $_ = set $resources "GPU" (float64 .model.part) }}
{{- end }}
{{- end }}
{{- toYaml $resources }}
{{- end }}

{{/* The number that a Kubernetes quantity stands for. */}}
{{- define "shoal.amount" -}}
{{- $text := toString . }}
{{- $unit := regexFind "(m|[kMGTP]|[KMGTP]i)$" $text }}
{{- $factors := dict "" 1 "m" 1e-3 "k" 1e3 "M" 1e6 "G" 1e9 "T" 1e12 "P" 1e15 }}
{{- $binary := 1 }}
{{- range list "Ki" "Mi" "Gi" "Ti" "Pi" }}
{{- $binary = mul $binary 1024 }}
{{- $_ := set $factors . $binary }}
{{- end }}
{{- mulf (trimSuffix $unit $text | float64) (get $factors $unit) | printf "%f" }}
{{- end }}

{{/* config.limits.max_body_size in bytes. Shoal's sizes may be in any case, with spaces and a B. */}}
{{- define "shoal.maxBodyBytes" -}}
{{- $size := (.Values.config.limits | default dict).max_body_size | default "16Mi" }}
{{- $size = toString $size | nospace | upper | trimSuffix "B" | replace "I" "i" }}
{{- include "shoal.amount" (regexReplaceAll "K$" $size "k") | float64 | int64 }}
{{- end }}

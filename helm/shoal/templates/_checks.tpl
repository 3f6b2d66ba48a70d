{{/* Mistakes that the schema cannot see, or cannot explain. */}}
{{- define "shoal.validate" -}}
{{- $config := .Values.config }}
{{- $layout := include "shoal.layout" . | fromYaml }}
{{- if $config.models }}
{{- include "shoal.validateList" . }}
{{- else }}
{{- $_ := required "set config.model to a Hub name or a folder, or list several in config.models" $config.model }}
{{- end }}
{{- $names := list "shared-gpu" }}
{{- range (include "shoal.models" . | fromYaml).models }}
{{- include "shoal.forModel" (dict "root" $ "model" . "template" "shoal.validateModel") }}
{{- $names = append $names .name }}
{{- end }}
{{- range $name, $_ := .Values.workerOverrides }}
{{- if not (has $name $names) }}
{{- fail (printf "workerOverrides.%s is none of %s" $name (join ", " $names)) }}
{{- end }}
{{- end }}
{{- range $key, $secret := dict "api_key" "apiKey" "admin_key" "adminKey" "metrics_key" "metricsKey" }}
{{- if or (get $config $key) (and (hasKey $config $key) (kindIs "string" (get $config $key))) }}
{{- fail (printf "config.%s would be stored and logged in the clear: put it in a Secret, and set secrets.%s.name" $key $secret) }}
{{- end }}
{{- end }}
{{- if or $config.tls_cert $config.tls_key }}
{{- fail "config.tls_cert and config.tls_key do not apply here: end TLS at ingress or gatewayApi" }}
{{- end }}
{{- if $config.ray_address }}
{{- fail "config.ray_address does not apply here: the chart starts its own Ray cluster" }}
{{- end }}
{{- range $name, $tenant := $config.tenants }}
{{- if get $tenant "api_key" }}
{{- fail (printf "config.tenants.%s.api_key would be stored and logged in the clear: put the tenants' keys in a Secret, and set secrets.tenants.name" $name) }}
{{- end }}
{{- end }}
{{- if and $config.tenants (not .Values.secrets.tenants.name) }}
{{- fail "config.tenants have no keys: put those in a Secret, and set secrets.tenants.name" }}
{{- end }}
{{- if ne (list $layout.httpPort $layout.grpcPort 6379.0 8080.0 8265.0 52365.0 | uniq | len) 6 }}
{{- fail "config.port and config.grpc_port must differ from each other, and from Ray's 6379, 8080, 8265 and 52365" }}
{{- end }}
{{- range $key, $port := dict "port" $layout.httpPort "grpc_port" $layout.grpcPort }}
{{- if and (ge $port 10001.0) (le $port 19999.0) }}
{{- fail (printf "config.%s is %v, and Ray's processes take ports 10001 to 19999" $key $port) }}
{{- end }}
{{- end }}
{{- range $entry := .Values.env }}
{{- range list "model" "models" "revision" "device" "tensor_parallel" "pipeline_parallel" "ranks_per_node" "rank_resources" "replicas" "prefill_replicas" "gateways" "drain_timeout_s" "host" "port" "grpc_port" "ingress" }}
{{- if eq $entry.name (print "SHOAL_" (upper .)) }}
{{- fail (printf "the pods would not follow %s in env: set config.%s" $entry.name .) }}
{{- end }}
{{- end }}
{{- end }}
{{- if and .Values.modelCache.prefetch.enabled (not (include "shoal.cacheClaim" .)) }}
{{- fail "modelCache.prefetch needs a claim to fill: set modelCache.existingClaim or modelCache.persistence.enabled" }}
{{- end }}
{{- with .Values.monitoring }}
{{- if and .podMonitor.enabled (or $.Values.secrets.apiKey.name $.Values.secrets.tenants.name) (not $.Values.secrets.metricsKey.name) }}
{{- fail "with an API key, monitoring.podMonitor needs a key of its own: set secrets.metricsKey.name" }}
{{- end }}
{{- if and .alerts.enabled (not .podMonitor.enabled) }}
{{- fail "monitoring.alerts reads the PodMonitor's series: set monitoring.podMonitor.enabled" }}
{{- end }}
{{- end }}
{{- end }}

{{- define "shoal.validateList" -}}
{{- range list "model" "revision" "tokenizer" "hf_overrides" "served_model_name" "chat_template" "adapters" "assistant_models" "draft_head" }}
{{- if get $.Values.config . }}
{{- fail (printf "config.%s belongs to one model: beside config.models, put it in an entry" .) }}
{{- end }}
{{- end }}
{{- $owners := dict }}
{{- range $index, $model := (include "shoal.models" . | fromYaml).models }}
{{- $_ := required (printf "set config.models[%d].model to a Hub name or a folder" $index) $model.config.model }}
{{- range concat $model.names (keys ($model.config.adapters | default dict)) }}
{{- if and (hasKey $owners (trim .)) (ne (get $owners (trim .)) $index) }}
{{- fail (printf "two entries of config.models answer to %q: rename one, as with served_model_name" (trim .)) }}
{{- end }}
{{- $_ = set $owners (trim .) $index }}
{{- end }}
{{- end }}
{{- end }}

{{- define "shoal.validateModel" -}}
{{- $config := .Values.config }}
{{- $layout := include "shoal.layout" . | fromYaml }}
{{- if or (lt $layout.maxReplicas 1.0) (gt $layout.minReplicas $layout.maxReplicas) }}
{{- fail (printf "config.replicas is %v: write a count of at least 1, or MIN:MAX with MAX at least 1 and at least MIN" $config.replicas) }}
{{- end }}
{{- if gt $layout.minPrefill $layout.maxPrefill }}
{{- fail (printf "config.prefill_replicas is %v: write a count, or MIN:MAX with MAX at least MIN" $config.prefill_replicas) }}
{{- end }}
{{- include "shoal.validateResources" . }}
{{- end }}

{{/* The API server takes a RayService whose pods it would refuse, and none then appears. */}}
{{- define "shoal.validateResources" -}}
{{- $values := .Values }}
{{- $layout := include "shoal.layout" . | fromYaml }}
{{- $owners := set (pick $values "head" "gateway" "worker" "autoscaler") "modelCache.prefetch" $values.modelCache.prefetch }}
{{- range $path, $owner := $owners }}
{{- $resources := $owner.resources | default dict }}
{{- range $name, $request := $resources.requests }}
{{- $limit := get ($resources.limits | default dict) $name }}
{{- if and $limit (gt (include "shoal.amount" $request | float64) (include "shoal.amount" $limit | float64)) }}
{{- fail (printf "%s.resources requests %v of %s, above its limit of %v: set both" $path $request $name $limit) }}
{{- end }}
{{- end }}
{{- end }}
{{- $gpus := $layout.gpus | ternary $layout.ranksPerPod 0.0 }}
{{- range $amounts := $values.worker.resources }}
{{- with get $amounts $values.worker.gpuResourceName }}
{{- if ne (float64 .) $gpus }}
{{- fail (printf "worker.resources asks for %v GPU(s), and a pod's ranks use %v: leave them out, and set config.tensor_parallel or config.replicas" . $gpus) }}
{{- end }}
{{- end }}
{{- end }}
{{- if hasKey ($values.config.rank_resources | default dict) "GPU" }}
{{- fail "config.rank_resources.GPU does not apply here: each rank gets one, unless config.device is cpu" }}
{{- end }}
{{- end }}

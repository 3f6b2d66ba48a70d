{{/*
Each model as YAML under `models`, with its name, its worker group, and the config that would serve
it alone. A config with a single `model` has one, in the group `worker`.
*/}}
{{- define "shoal.models" -}}
{{- $top := omit .Values.config "models" }}
{{- $models := list }}
{{- range $entry := .Values.config.models }}
{{- $entry = kindIs "string" $entry | ternary (dict "model" $entry) $entry }}
{{- $config := omit $top "memory_fraction" "memory_limit" }}
{{- range $key, $value := $entry }}
{{- $default := get $config $key }}
{{- if and (kindIs "map" $value) (kindIs "map" $default) }}
{{- $value = mergeOverwrite (deepCopy $default) $value }}
{{- end }}
{{- if or (not (kindIs "invalid" $value)) (eq $key "ranks_per_node") }}
{{- $_ := set $config $key $value }}
{{- end }}
{{- end }}
{{- $names := $config.served_model_name | default (list $config.model) }}
{{- $names = kindIs "slice" $names | ternary $names (toString $names | splitList ",") | toStrings }}
{{- $name := first $names | trim }}
{{- $slug := regexReplaceAll "[^a-z0-9]+" (base $name | lower) "-" | trunc 12 | trimAll "-" }}
{{- $group := printf "m-%s-%s" ($slug | default "x") (include "shoal.checksum" $name) }}
{{- $part := $config.memory_fraction | default 1 | float64 }}
{{- $onOneGpu := and (ne (toString $config.device) "cpu") (eq (include "shoal.ranks" $config | int) 1) }}
{{- if and $onOneGpu (lt $part 1.0) (not (hasKey $.Values.workerOverrides $name)) }}
{{- $group = "shared-gpu" }}
{{- else }}
{{- $part = 1.0 }}
{{- end }}
{{- $models = append $models (dict "name" $name "names" $names "group" $group "part" $part "config" $config) }}
{{- end }}
{{- toYaml (dict "models" ($models | default (list (dict "name" $top.model "group" "worker" "part" 1 "config" $top)))) }}
{{- end }}

{{/*
Calls a template as if the chart had one model: root, model (of shoal.models), template.
Its `worker` values have the model's workerOverrides.
*/}}
{{- define "shoal.forModel" -}}
{{- $values := omit .root.Values "config" "worker" }}
{{- $worker := deepCopy .root.Values.worker }}
{{- range $key, $value := get .root.Values.workerOverrides (eq .model.group "shared-gpu" | ternary .model.group .model.name) | default dict }}
{{- $_ := set $worker $key $value }}
{{- end }}
{{- $_ := set $values "config" .model.config }}
{{- $_ = set $values "worker" $worker }}
{{- $context := dict "Values" $values "Release" .root.Release "Chart" .root.Chart "Files" .root.Files "model" .model }}
{{- $_ = set $context "listed" .root.Values.config.models }}
{{- include .template $context }}
{{- end }}

{{/* Each of Ray's groups of workers as YAML under `groups`, with its bounds and its first model. */}}
{{- define "shoal.workerGroups" -}}
{{- $groups := list }}
{{- $shared := dict "name" "shared-gpu" "first" 1 "minReplicas" 0 }}
{{- $least := 0.0 }}
{{- $most := 0.0 }}
{{- $starting := 0.0 }}
{{- $count := 0 }}
{{- range $model := (include "shoal.models" . | fromYaml).models }}
{{- $layout := include "shoal.forModel" (dict "root" $ "model" $model "template" "shoal.layout") | fromYaml }}
{{- if eq $model.group "shared-gpu" }}
{{- $_ := set $shared "model" ($shared.model | default $model) }}
{{- $least = addf $least (mulf $model.part $layout.leastOfBoth) }}
{{- $most = addf $most (mulf $model.part $layout.mostOfBoth) }}
{{- $starting = addf $starting (mulf $model.part $layout.firstOfBoth) }}
{{- $count = add $count $layout.mostOfBoth }}
{{- else }}
{{- $groups = append $groups (dict
  "name" $model.group "model" $model "minReplicas" $layout.minReplicas
  "first" $layout.firstWorkers "least" $layout.minWorkers "most" $layout.maxWorkers
) }}
{{- end }}
{{- end }}
{{- if $shared.model }}
{{- /* In whatever order they wake, every GPU but one ends up more than half reserved. */}}
{{- $_ := set $shared "most" (le $most 1.0 | ternary 1 (min $count (mulf $most 2 | ceil))) }}
{{- $_ = set $shared "least" (ceil $least) }}
{{- $_ = set $shared "first" (ceil $starting) }}
{{- $_ = set $shared.model "processes" (divf $count (ceil $most) | ceil) }}
{{- $groups = append $groups $shared }}
{{- end }}
{{- toYaml (dict "groups" $groups) }}
{{- end }}

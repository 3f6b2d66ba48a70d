# templates/alerts.yaml fills in $job, $min_replicas and $first_token_s. With config.models, a rule
# that has $model_series is repeated for each model, and $served names it.
- alert: ShoalDown
  expr: absent(up{job="$job"} == 1)
  for: 5m
  labels: {severity: critical}
  annotations:
    summary: No gateway of $job has answered Prometheus for five minutes.
- alert: ShoalNoReadyReplica
  expr: >-
    (sum(shoal_replica_ready{$model_series}) or vector(0)) == 0
    and on () (sum(shoal_queued_requests{$model_series}) > 0 or vector($min_replicas) > 0)
    and on () up{job="$job"} == 1
  for: 10m
  labels: {severity: critical}
  annotations:
    summary: $served needs a replica, and has had none for ten minutes.
- alert: ShoalReplicasMissing
  expr: 0 < sum(shoal_replica_ready{$model_series}) < $min_replicas
  for: 20m
  labels: {severity: warning}
  annotations:
    summary: $served has {{ $value }} of at least $min_replicas replicas.
- alert: ShoalErrors
  expr: >-
    sum(rate(shoal_requests_total{job="$job", code=~"INTERNAL|UNAVAILABLE", route!="/health"}[5m]))
    / sum(rate(shoal_requests_total{job="$job", route!="/health"}[5m])) > 0.02
  for: 5m
  labels: {severity: critical}
  annotations:
    summary: $job fails {{ $value | humanizePercentage }} of requests.
- alert: ShoalOverloaded
  expr: sum(rate(shoal_refusals_total{job="$job", reason="overloaded"}[5m])) > 0
  for: 10m
  labels: {severity: warning}
  annotations:
    summary: $job refuses {{ $value | humanize }} requests a second, for full queues or tenants' limits.
- alert: ShoalSlowFirstToken
  expr: >-
    histogram_quantile(0.95,
    sum by (le) (rate(shoal_time_to_first_token_seconds_bucket{$model_series}[5m]))) > $first_token_s
  for: 15m
  labels: {severity: warning}
  annotations:
    summary: One request in twenty to $served waits {{ $value | humanizeDuration }} for a token.
- alert: ShoalPreempting
  expr: >-
    sum(rate(shoal_preemptions_total{$model_series}[10m]))
    / sum(rate(shoal_served_requests_total{$model_series}[10m])) > 0.1
  for: 15m
  labels: {severity: warning}
  annotations:
    summary: $served is short of KV blocks, and preempts {{ $value | humanize }} times per request.
- alert: ShoalStreamsMoving
  expr: sum(rate(shoal_moved_streams_total{job="$job"}[15m])) > 0
  for: 30m
  labels: {severity: warning}
  annotations:
    summary: $job keeps losing replicas in the middle of streams.
- alert: ShoalRouterDown
  expr: max(shoal_router_up{job="$job"}) == 0
  for: 5m
  labels: {severity: warning}
  annotations:
    summary: $job places requests without its router, and so without regard to caches.
- alert: ShoalModelFailed
  expr: max(shoal_model_failed{$model_series}) == 1
  for: 5m
  labels: {severity: critical}
  annotations:
    summary: $served cannot be loaded, and its calls are refused.

# Grafana's dashboard model, but for the panels, which templates/dashboard.yaml lays out.
schemaVersion: 39
tags: [shoal]
refresh: 30s
graphTooltip: 1
time: {from: now-1h, to: now}
templating:
  list:
    - {name: datasource, type: datasource, query: prometheus}
    - name: job
      type: query
      datasource: {type: prometheus, uid: "${datasource}"}
      query: label_values(shoal_router_up, job)
      refresh: 2
panels:
  - title: Requests
    unit: reqps
    queries:
      "{{protocol}} {{code}}": sum by (protocol, code) (rate(shoal_requests_total{job="$job"}[$__rate_interval]))
  - title: Tokens per second
    unit: short
    queries:
      generated: sum(rate(shoal_generated_tokens_total{job="$job"}[$__rate_interval]))
      prompt: sum(rate(shoal_prompt_tokens_total{job="$job"}[$__rate_interval]))
      from cache: sum(rate(shoal_cached_tokens_total{job="$job"}[$__rate_interval]))
  - title: Replicas
    unit: short
    queries:
      ready: sum(shoal_replica_ready{job="$job"})
      known: count(shoal_replica_ready{job="$job"})
      ready for prefill: sum(shoal_prefill_replica_ready{job="$job"}) or vector(0)
  - title: Time to first token
    unit: s
    queries:
      p50: histogram_quantile(0.5, sum by (le) (rate(shoal_time_to_first_token_seconds_bucket{job="$job"}[$__rate_interval])))
      p95: histogram_quantile(0.95, sum by (le) (rate(shoal_time_to_first_token_seconds_bucket{job="$job"}[$__rate_interval])))
      p99: histogram_quantile(0.99, sum by (le) (rate(shoal_time_to_first_token_seconds_bucket{job="$job"}[$__rate_interval])))
  - title: Time between tokens
    unit: s
    queries:
      p50: histogram_quantile(0.5, sum by (le) (rate(shoal_inter_token_seconds_bucket{job="$job"}[$__rate_interval])))
      p95: histogram_quantile(0.95, sum by (le) (rate(shoal_inter_token_seconds_bucket{job="$job"}[$__rate_interval])))
      p99: histogram_quantile(0.99, sum by (le) (rate(shoal_inter_token_seconds_bucket{job="$job"}[$__rate_interval])))
  - title: Time in the queue
    unit: s
    queries:
      p50: histogram_quantile(0.5, sum by (le) (rate(shoal_queue_time_seconds_bucket{job="$job"}[$__rate_interval])))
      p95: histogram_quantile(0.95, sum by (le) (rate(shoal_queue_time_seconds_bucket{job="$job"}[$__rate_interval])))
      p99: histogram_quantile(0.99, sum by (le) (rate(shoal_queue_time_seconds_bucket{job="$job"}[$__rate_interval])))
  - title: Requests in progress
    unit: short
    queries:
      running: sum(shoal_running_requests{job="$job"})
      waiting at replicas: sum(shoal_waiting_requests{job="$job"})
      waiting at gateways: sum(shoal_queued_requests{job="$job"})
  - title: KV blocks in use
    unit: percentunit
    queries:
      "{{owner}}": 1 - shoal_kv_blocks_free{job="$job"} / shoal_kv_blocks{job="$job"}
  - title: Hit rates
    unit: percentunit
    queries:
      prefix cache: >-
        sum(rate(shoal_prefix_cache_hits_total{job="$job"}[$__rate_interval]))
        / sum(rate(shoal_prefix_cache_queries_total{job="$job"}[$__rate_interval]))
      drafted tokens: >-
        sum(rate(shoal_accepted_tokens_total{job="$job"}[$__rate_interval]))
        / sum(rate(shoal_drafted_tokens_total{job="$job"}[$__rate_interval]))
  - title: Open requests per gateway
    unit: short
    queries:
      "{{owner}}": shoal_open_requests{job="$job"}
  - title: Refusals
    unit: reqps
    queries:
      "{{reason}}": sum by (reason) (rate(shoal_refusals_total{job="$job"}[$__rate_interval]))
  - title: Interruptions
    unit: ops
    queries:
      preemptions: sum(rate(shoal_preemptions_total{job="$job"}[$__rate_interval]))
      moved streams: sum(rate(shoal_moved_streams_total{job="$job"}[$__rate_interval]))
      rebalanced: sum(rate(shoal_rebalanced_requests_total{job="$job"}[$__rate_interval]))
      hand-overs: sum(rate(shoal_handovers_total{job="$job"}[$__rate_interval]))
      failed fetches: sum(rate(shoal_kv_failed_fetches_total{job="$job"}[$__rate_interval]))
      damaged files: sum(rate(shoal_kv_damaged_pages_total{job="$job"}[$__rate_interval]))
  - title: Tokens restored per second
    unit: short
    queries:
      from host memory: sum(rate(shoal_kv_host_restored_tokens_total{job="$job"}[$__rate_interval]))
      from disk: sum(rate(shoal_kv_disk_restored_tokens_total{job="$job"}[$__rate_interval]))
      from peers: sum(rate(shoal_kv_fetched_tokens_total{job="$job"}[$__rate_interval]))
  - title: KV between replicas
    unit: Bps
    queries:
      "{{owner}} in": rate(shoal_kv_fetched_bytes_total{job="$job"}[$__rate_interval])
      "{{owner}} out": rate(shoal_kv_sent_bytes_total{job="$job"}[$__rate_interval])
  - title: Host tier in use
    unit: percentunit
    queries:
      "{{owner}}": shoal_kv_host_blocks_used{job="$job"} / clamp_min(shoal_kv_host_blocks{job="$job"}, 1)
  - title: Disk tier in use
    unit: bytes
    queries:
      "{{owner}}": shoal_kv_disk_bytes{job="$job"}
# With config.models these come first, and a variable narrows the other panels to some models.
modelVariable:
  name: model
  type: query
  datasource: {type: prometheus, uid: "${datasource}"}
  query: label_values(shoal_model_failed{job="$job"}, model)
  refresh: 2
  multi: true
  includeAll: true
  allValue: .*
modelPanels:
  - title: Requests by model
    unit: reqps
    queries:
      "{{model}}": sum by (model) (rate(shoal_requests_total{job="$job", model!=""}[$__rate_interval]))
  - title: Ready replicas by model
    unit: short
    queries:
      "{{model}}": sum by (model) (shoal_replica_ready{job="$job"})
  - title: Models that cannot load
    unit: short
    queries:
      "{{model}}": max by (model) (shoal_model_failed{job="$job"})

config:
  model: HuggingFaceTB/SmolLM2-135M-Instruct
  device: cpu
  tensor_parallel: 2
  gateways: 1
  port: 8100
  rank_resources: {fast_disk: 1}
upgrade: {strategy: None}
networkPolicy: {enabled: false}
autoscaler: {syncBounds: false}

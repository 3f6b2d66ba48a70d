# A large model on its own GPUs, two small ones that share a GPU, and one on CPUs.
config:
  max_running: 64
  models:
    - model: org/Large-70B
      served_model_name: [chat, default]
      tensor_parallel: 4
      replicas: "2:3"
      adapters: {pirate: org/pirate-lora}
    - {model: org/embedder, memory_fraction: 0.2, replicas: "1:2"}
    - {model: org/reranker, memory_fraction: 0.3, replicas: "0:1"}
    - {model: org/tiny, device: cpu, replicas: "0:1"}
worker:
  nodeSelector: {pool: h100}
workerOverrides:
  shared-gpu:
    nodeSelector: {pool: l4}
  org/tiny:
    nodeSelector: {}
modelCache:
  existingClaim: cache
  prefetch: {enabled: true}
monitoring:
  podMonitor: {enabled: true}
  alerts: {enabled: true}
  dashboard: {enabled: true}

config:
  model: meta-llama/Llama-3.1-405B-Instruct
  tensor_parallel: 16
  replicas: 2:4
  gateways: 3
  drain_timeout_s: 300
  kv_memory: 20GiB
  autoscaling: {target_utilization: 0.6}
  limits: {max_body_size: 4MiB}
  generation_defaults: {temperature: 0.7, stop: ["1.5"]}
  chat_template: "{% for m in messages %}{{ m.content }}\n{% endfor %}"
image: {repository: example.com/shoal, tag: "1"}
imagePullSecrets: [{name: registry}]
secrets:
  hubToken: {name: hub}
  apiKey: {name: keys}
  adminKey: {name: keys}
  metricsKey: {name: keys}
  rayToken: {name: ray}
worker:
  runtimeClassName: nvidia
  nodeSelector: {pool: gpu}
  tolerations: [{key: nvidia.com/gpu, operator: Exists, effect: NoSchedule}]
  resources:
    limits: {memory: 900Gi}
head:
  nodeSelector: {pool: system}
modelCache:
  persistence: {enabled: true, storageClassName: shared}
  prefetch: {enabled: true}
service:
  type: LoadBalancer
  annotations: {example.com/internal: "true"}
ingress:
  enabled: true
  className: nginx
  http: {host: chat.example.com, tlsSecretName: tls}
  grpc: {host: grpc.example.com, tlsSecretName: tls}
gatewayApi:
  enabled: true
  parentRefs: [{name: edge, sectionName: https}]
  http: {hostnames: [chat.example.com]}
  grpc: {hostnames: [grpc.example.com]}
networkPolicy:
  clients: [{namespaceSelector: {matchLabels: {team: apps}}}]
gcsFaultTolerance:
  enabled: true
  redisAddress: redis:6379
  redisUsername: ray
  redisPassword: {name: redis}
monitoring:
  podMonitor: {enabled: true, labels: {release: prometheus}}
  alerts: {enabled: true, runbookUrl: https://example.com/runbook}
  dashboard: {enabled: true}
env:
  - {name: NCCL_DEBUG, value: WARN}
  - {name: RAY_LOG_TO_STDERR, value: "0"}
volumes: [{name: extra, emptyDir: {}}]
volumeMounts: [{name: extra, mountPath: /extra}]
podLabels: {team: search}
podAnnotations: {example.com/note: "yes"}

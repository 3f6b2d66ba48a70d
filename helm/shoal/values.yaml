# The keys of `shoal serve --config`. Worker pods follow from tensor_parallel, pipeline_parallel,
# ranks_per_node and replicas, and every grace period from drain_timeout_s.
config:
  # Or several under `models`, each of which gets a group of worker pods.
  model: ""
  # cuda gives each rank a GPU. cpu asks for none, and takes the CPU image.
  device: cuda
  # Each gateway has a pod of its own.
  gateways: 2

# Replaces RELEASE-shoal as the name of the RayService and its Service.
fullnameOverride: ""

image:
  repository: shoal
  # Unset, the chart's appVersion with -cuda or -cpu.
  tag: ""
  pullPolicy: IfNotPresent
imagePullSecrets: []

# Secrets that exist in the namespace. One with no name is not used.
secrets:
  hubToken:
    name: ""
    key: token
  # Each may hold several keys, separated by commas.
  apiKey:
    name: ""
    key: api-key
  # JSON, such as {"search": {"api_key": ["KEY"]}}. Weights and limits may stand in config.tenants.
  tenants:
    name: ""
    key: tenants
  adminKey:
    name: ""
    key: admin-key
  metricsKey:
    name: ""
    key: metrics-key
  # Ray's own token, under the key auth_token. Unset, KubeRay makes one for each cluster.
  rayToken:
    name: ""

# The pods that hold the model.
worker:
  # A replica with more ranks than this spans pods. config.ranks_per_node overrides it.
  maxRanksPerPod: 8
  gpuResourceName: nvidia.com/gpu
  # Of one pod; the GPUs are added. Unset, a rank gets 2 CPUs and 16Gi beside a GPU, or else
  # 4 CPUs and 8Gi.
  resources: {}
  # The size of /dev/shm. What it holds counts against the pod's memory.
  sharedMemory: 4Gi
  runtimeClassName: ""
  priorityClassName: ""
  nodeSelector: {}
  tolerations: []
  affinity: {}
  topologySpreadConstraints: []

# With config.models, keys of `worker` that one model's pods have in place of those above, under the
# model's first name. GPU models that set memory_fraction and are not named here share the pods of
# the group shared-gpu, which can be named here too.
workerOverrides: {}

# The pods that take requests, tokenize them and stream the answers.
gateway:
  resources:
    requests: {cpu: 1, memory: 3Gi}
    limits: {memory: 3Gi}
  priorityClassName: ""
  nodeSelector: {}
  tolerations: []
  affinity: {}
  # Unset, gateways prefer different nodes.
  topologySpreadConstraints: []

# Ray's control plane. It holds no model and takes no requests.
head:
  resources:
    requests: {cpu: 1, memory: 4Gi}
    limits: {memory: 4Gi}
  priorityClassName: ""
  nodeSelector: {}
  tolerations: []
  affinity: {}

# Ray's autoscaler, which adds and removes pods as replicas come and go.
autoscaler:
  # How long a worker pod stays after its replica has stopped.
  idleTimeoutSeconds: 60
  # KubeRay does not pass new pod counts on to a running cluster, so a Job does. It needs a Role
  # that may patch RayClusters.
  syncBounds: true
  resources:
    requests: {cpu: 100m, memory: 512Mi}
    limits: {memory: 512Mi}

# Holds the Hub's files. Without a claim, each pod downloads what it needs into an emptyDir.
# Every gateway and worker mounts the claim, so on several nodes it must be ReadWriteMany.
modelCache:
  existingClaim: ""
  # A claim made by the chart. It outlives `helm uninstall`.
  persistence:
    enabled: false
    size: 200Gi
    storageClassName: ""
    accessModes: [ReadWriteMany]
  # A Job that downloads the models and their adapters into the claim, on a node with no GPU.
  prefetch:
    enabled: false
    resources:
      requests: {cpu: 500m, memory: 1Gi}
      limits: {memory: 4Gi}

# One Service carries HTTP on config.port (8000) and gRPC on config.grpc_port (9000).
service:
  type: ClusterIP
  annotations: {}

# One Ingress for each protocol that has a host.
ingress:
  enabled: false
  className: ""
  http:
    host: ""
    tlsSecretName: ""
    annotations: {}
  grpc:
    host: ""
    tlsSecretName: ""
    annotations: {}

# An HTTPRoute and a GRPCRoute. TLS ends at the listeners that parentRefs name.
gatewayApi:
  enabled: false
  parentRefs: []
  http:
    hostnames: []
  # There is a GRPCRoute only if it has hostnames, and they must differ from HTTP's.
  grpc:
    hostnames: []

networkPolicy:
  enabled: true
  # Who may call HTTP and gRPC, as NetworkPolicy peers. Empty admits everybody.
  # List Prometheus and your ingress controller here too.
  clients: []
  # Who may reach Ray's dashboard, through which KubeRay deploys the application.
  operator:
    - namespaceSelector: {}
      podSelector:
        matchLabels:
          app.kubernetes.io/component: kuberay-operator

# Node drains leave all but one of the gateways, and of the minimum of worker pods.
podDisruptionBudget:
  enabled: true

upgrade:
  # NewCluster starts a second cluster when pods or the model change, and then moves traffic.
  # None never does, and so needs no spare GPUs.
  strategy: NewCluster

# Keeps Ray's state in Redis, so that serving goes on while the head is replaced.
gcsFaultTolerance:
  enabled: false
  redisAddress: ""
  redisUsername: ""
  redisPassword:
    name: ""
    key: password

monitoring:
  podMonitor:
    enabled: false
    interval: 15s
    labels: {}
  alerts:
    enabled: false
    labels: {}
    # Where you publish docs/runbook.md. Each alert links to its section.
    runbookUrl: ""
    timeToFirstTokenSeconds: 5
  # A ConfigMap for Grafana's sidecar.
  dashboard:
    enabled: false
    labels:
      grafana_dashboard: "1"

# The rest applies to every pod. An entry of env replaces the chart's own of the same name.
env: []
volumes: []
volumeMounts: []
podLabels: {}
podAnnotations: {}
# For gateways, workers and the prefetch Job. KubeRay makes the head's.
serviceAccountName: ""
podSecurityContext:
  runAsNonRoot: true
  runAsUser: 1000
  runAsGroup: 1000
  fsGroup: 1000
  fsGroupChangePolicy: OnRootMismatch
  seccompProfile:
    type: RuntimeDefault
securityContext:
  allowPrivilegeEscalation: false
  readOnlyRootFilesystem: true
  capabilities:
    drop: [ALL]

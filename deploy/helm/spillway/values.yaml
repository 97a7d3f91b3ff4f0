# Replaces the release's name at the start of every object's name.
fullnameOverride: ""
# For every object and pod. Selectors do not use them, so they may change.
commonLabels: {}

image:
  # Where the images are. Each is REPOSITORY:VERSION-cpu, -cuda or -rocm.
  repository: spillway
  # The chart's appVersion, unless given.
  version: ""
  pullPolicy: IfNotPresent
  pullSecrets: []

# What every role listens on. An IPv6 cluster needs "::".
host: 0.0.0.0
logLevel: info
logFormat: json
# An OpenTelemetry collector to send traces to, under TLS unless it starts with http://.
otlpEndpoint: ""

# The chart generates each of the next three unless it is given an existingSecret, and `helm upgrade` keeps them.
# `helm template` generates new ones each time, so with Argo CD or the like, give it all three.

# The roles know each other by a shared token, by mutual TLS, or by both. Only TLS encrypts.
clusterToken:
  enabled: true
  existingSecret: ""
  key: token
tls:
  enabled: true
  # A Secret with tls.crt, tls.key and ca.crt. The certificate names the scheduler's Service, FULLNAME-scheduler, and
  # is good for both servers and clients.
  existingSecret: ""

# The keys that clients must send, separated by commas.
apiKey:
  # With false, anyone who reaches a gateway may use it.
  enabled: true
  existingSecret: ""
  key: api-key

# A Hugging Face token, for private and gated models.
hubToken:
  existingSecret: ""
  key: token

# The account of gateways and workers, as for a cloud's workload identity. Schedulers have their own, for their Lease.
serviceAccount:
  create: false
  # One that exists, or the name of the new one. That is FULLNAME unless given.
  name: ""
  annotations: {}
  # Spillway needs no token there, but a container of yours may.
  automountToken: false

podSecurityContext:
  runAsNonRoot: true
  runAsUser: 10001
  runAsGroup: 10001
  fsGroup: 10001
  fsGroupChangePolicy: OnRootMismatch
  seccompProfile: {type: RuntimeDefault}
securityContext:
  allowPrivilegeEscalation: false
  readOnlyRootFilesystem: true
  capabilities: {drop: [ALL]}

# Each of gateway, scheduler and worker also takes args (more flags), env, envFrom, initContainers, extraContainers,
# volumes, volumeMounts, podLabels, podAnnotations, nodeSelector, tolerations, affinity, topologySpreadConstraints,
# priorityClassName, runtimeClassName, serviceAccountName (one that exists), supplementalGroups, and an image of its own:
#   image: {repository: my-team/patched, tag: 0.1.0-cuda, digest: "sha256:..."}
gateway:
  replicas: 2
  # The model for requests that name none, or a hosted one such as claude-*. Without it, the one served longest.
  defaultModel: ""
  # Lets all API keys share cached prefixes. Callers can then tell what others have sent.
  sharePrefixCache: false
  # Seconds that a stopping gateway still takes requests, while Services and Ingresses learn that it is going.
  drainDelay: 5
  # Seconds that its requests then have to finish. Make it longer than your longest reply.
  drainTimeout: 300
  resources:
    requests: {cpu: 500m, memory: 512Mi}
  disruptionBudget: {enabled: true, maxUnavailable: 1}
  autoscaling:
    enabled: false
    minReplicas: 2
    maxReplicas: 8
    # A percentage of the CPU request.
    cpuUtilization: 70
  service:
    type: ClusterIP
    port: 1919
    annotations: {}
    # Generates no API key, and permits a NodePort or a LoadBalancer without one, for a network that you trust.
    allowAnonymous: false
  ingress:
    enabled: false
    className: ""
    host: ""
    tlsSecret: ""
    annotations: {}
    # Generates no API key, and permits an Ingress without one, for one that checks its callers itself.
    allowAnonymous: false

scheduler:
  # One leads and the others stand by.
  replicas: 2
  resources:
    requests: {cpu: 500m, memory: 256Mi}
  disruptionBudget: {enabled: true, maxUnavailable: 1}

# The one pool of workers, or the defaults of each of `pools`.
worker:
  # A hub id, or a path in one of `volumes` or under /cache.
  model: ibm-granite/granite-3.1-1b-a400m-instruct
  # A commit of that hub id, all 40 characters, so that every pod has the same weights whenever it starts.
  revision: ""
  # The model's name in the API: the hub id or the path's last part, unless given.
  servedModelName: ""
  # nvidia or amd gives each worker a GPU, and none runs on the CPU. amd needs the nodes' render group in
  # supplementalGroups.
  gpu: nvidia
  # Replaces nvidia.com/gpu or amd.com/gpu, as for a MIG slice, of which a pod can use one.
  gpuResource: ""
  # Pods.
  replicas: 1
  # GPUs in each pod, with a worker for each. They keep one copy of the experts in host memory.
  devices: 1
  # How many workers split the model by layers, and together are one replica. If that is more than devices, each such
  # group takes several pods.
  pipelineParallelSize: 1
  # The number of layers for each stage, such as [24, 16]. Without it, the split follows the GPUs' free memory.
  layerSplit: []
  # Seconds that a stopping worker's requests have to finish or move.
  drainTimeout: 30
  resources:
    # Host memory holds every expert, so ask for the checkpoint's size, and 4 GiB more for each device.
    # With no CPU limit, the request sets the number of threads, so raise it where the CPU computes experts.
    requests: {cpu: "4", memory: 8Gi}
  # Lets weights be interleaved over NUMA nodes. It adds SYS_NICE, which only the `privileged` Pod Security level allows.
  numaInterleave: false
  # Holds downloaded models and compiled kernels, at /cache.
  cache:
    # Gives each pod a claim that outlives it. Otherwise a new pod downloads its model again.
    persistent: true
    size: 100Gi
    storageClassName: ""
    # One claim for all the pool's pods instead. On several nodes it must be ReadWriteMany.
    existingClaim: ""
  disruptionBudget: {enabled: true, maxUnavailable: 1}
  autoscaling:
    enabled: false
    # 0 takes KEDA, and a release with one model.
    minReplicas: 1
    maxReplicas: 4
    # Running and queued requests for each worker or group. This takes KEDA, or monitoring.rules and a metrics adapter.
    requestsPerWorker: 16
    # A HorizontalPodAutoscaler's metrics, to scale on those instead.
    metrics: []
    # With the URL of your Prometheus, KEDA scales the pool. It also takes its trigger's authModes and authenticationRef.
    keda: {serverAddress: ""}

# Pools by name, each with whatever differs from `worker`:
#   pools:
#     large: {model: Qwen/Qwen3-30B-A3B-FP8, replicas: 2, resources: {requests: {memory: 36Gi}}}
#     small: {gpu: none}
pools: {}

networkPolicy:
  enabled: true
  # Who may reach the gateways, and who the metrics, as a NetworkPolicy's `from`. Empty means anyone.
  gatewayFrom: []
  metricsFrom: []

monitoring:
  # These two need the Prometheus Operator.
  serviceMonitor: {enabled: false, interval: 15s, labels: {}}
  rules: {enabled: false, labels: {}}
  # A ConfigMap for Grafana's sidecar to find.
  dashboard:
    enabled: false
    labels: {grafana_dashboard: "1"}

{{- $vendors := dict
  "nvidia" (dict "flavor" "cuda" "device" "cuda" "resource" "nvidia.com/gpu")
  "amd" (dict "flavor" "rocm" "device" "hip" "resource" "amd.com/gpu")
  "none" (dict "flavor" "cpu" "device" "cpu") }}

{{- $pools := include "spillway.pools" . | fromJson }}
{{- range $pool, $settings := $pools }}
{{- $part := dict "root" $ "role" "worker" "kind" "StatefulSet" "pool" $pool "settings" $settings }}
{{- $vendor := get $vendors $settings.gpu }}
{{- $cache := $settings.cache }}
{{- $count := int $settings.devices }}
{{- $stages := int $settings.pipelineParallelSize }}
{{- $pods := int $settings.podsPerGroup }}

{{- $devices := list }}
{{- range until $count }}
  {{- $devices = append $devices (ternary "cpu" (printf "%s:%d" $vendor.device .) (eq $vendor.device "cpu")) }}
{{- end }}
{{- if and (mod $count $stages) (mod $stages $count) }}
  {{- fail (printf "pool %s has %d devices in a pod and a pipelineParallelSize of %d: one must be a multiple of the other" $pool $count $stages) }}
{{- end }}
{{- if mod $settings.replicas $pods }}
  {{- fail (printf "pool %s has groups of %d pods, so its replicas must be a multiple of that" $pool $pods) }}
{{- end }}
{{- if and (gt $pods 1) $settings.autoscaling.enabled }}
  {{- fail (printf "pool %s has groups of %d pods, which an autoscaler would leave incomplete: raise devices, or turn autoscaling off" $pool $pods) }}
{{- end }}
{{- if and $settings.layerSplit (or (eq $stages 1) (ne (len $settings.layerSplit) $stages)) }}
  {{- fail (printf "pool %s needs a pipelineParallelSize of 2 or more for its layerSplit, and a number there for each stage" $pool) }}
{{- end }}

{{- with $vendor.resource }}
  {{- $resource := $settings.gpuResource | default . }}
  {{- if and (gt $count 1) (contains "/mig-" $resource) }}
    {{- fail (printf "pool %s has %d MIG devices in a pod, but CUDA shows a process only one: set devices to 1, and raise replicas" $pool $count) }}
  {{- end }}
  {{- range $bound := list "limits" "requests" }}
    {{- $given := dig "resources" $bound $resource $count $settings | toString }}
    {{- if ne $given (toString $count) }}
      {{- fail (printf "pool %s has %s: %s in resources.%s, but a worker uses one GPU and a pod has %d: remove that, and set devices or replicas to use more" $pool $resource $given $bound $count) }}
    {{- end }}
  {{- end }}
  {{- $_ := mergeOverwrite $settings (dict "resources" (dict "limits" (dict $resource $count))) }}
  {{- $taint := dict "key" . "operator" "Exists" "effect" "NoSchedule" }}
  {{- $_ := set $settings "tolerations" (append ($settings.tolerations | default list) $taint) }}
{{- end }}

{{- $hubToken := dict "name" $.Values.hubToken.existingSecret "key" $.Values.hubToken.key }}
{{- $pod := dict "flavor" $vendor.flavor "grace" (add $settings.drainTimeout 10) "secrets" (dict "HF_TOKEN" $hubToken) }}
{{- $model := $settings.model }}
{{- with $settings.revision }}
  {{- if hasPrefix "/" $model }}
    {{- fail (printf "pool %s has a revision, but its model is a path: only a hub id has commits" $pool) }}
  {{- end }}
  {{- if include "spillway.hasVariable" (list $settings "HF_HUB_CACHE") }}
    {{- fail (printf "pool %s has a revision, which is kept under /cache/revisions: remove HF_HUB_CACHE from its env" $pool) }}
  {{- end }}
  {{- /* In a hub cache of its own, the commit is never the main branch, and so always has this name. */}}
  {{- $_ := set $pod "env" (list (dict "name" "HF_HUB_CACHE" "value" (print "/cache/revisions/" .))) }}
  {{- $_ := set $pod "pull" (list (print "--revision=" .) $model) }}
  {{- $model = print $model "@" (trunc 7 .) }}
{{- end }}
{{- if $settings.numaInterleave }}
  {{- $_ := set $pod "capabilities" (list "SYS_NICE") }}
{{- end }}
{{- $args := list
  (print "--model=" $model)
  (print "--served-model-name=" $settings.servedModelName)
  (print "--device=" (join "," $devices))
  (print "--drain-timeout=" (int $settings.drainTimeout))
  (print "--share-weights=" (ternary "on" "off" (gt $count $stages)))
  "--worker-id=$(POD_NAME)" }}
{{- /* A worker sees a CPU limit as its quota, but not a request: it would take a thread for each core of the node. */}}
{{- $request := (($settings.resources).requests).cpu }}
{{- $hasOwn := or (include "spillway.hasVariable" (list $settings "SPILLWAY_MOE_CPU_THREADS")) (contains "--moe-cpu-threads" (toJson $settings.args)) }}
{{- if and $request (not (or $hasOwn (($settings.resources).limits).cpu)) }}
  {{- $cores := toString $request | trimSuffix "m" | float64 | mulf (ternary 0.001 1 (hasSuffix "m" (toString $request))) | int }}
  {{- /* Stages take turns on their replica's cores, one of which drives a GPU. */}}
  {{- $share := sub (div $cores (max 1 (div $count $stages))) (ternary 0 1 (eq $settings.gpu "none")) }}
  {{- $args = append $args (print "--moe-cpu-threads=" (max 1 $share)) }}
{{- end }}
{{- if gt $stages 1 }}
  {{- $args = append $args (print "--pipeline-parallel-size=" $stages) }}
{{- end }}
{{- with $settings.layerSplit }}
  {{- $args = append $args (print "--layer-split=" (join "," .)) }}
{{- end }}
{{- if gt $pods 1 }}
  {{- /* A certificate can name a pod, but not its address. */}}
  {{- $name := printf "$(POD_NAME).%s-metrics.%s.svc" (include "spillway.fullname" $) $.Release.Namespace }}
  {{- $host := ternary "$(POD_IP)" $name (empty (include "spillway.tlsSecret" $)) }}
  {{- $args = concat $args (list "--pipeline-stage=by-id" (print "--advertise-host=" $host)) }}
  {{- $_ := set $pod "ports" (dict "stage" 1921) }}
{{- end }}
{{- $_ := set $pod "args" $args }}
{{- /* An updated stage differs from the rest of its group. On /readyz, the update would wait for it for ever. */}}
{{- $_ := set $pod "readiness" (dict "path" (ternary "/rolloutz" "/readyz" (gt $pods 1)) "port" "metrics" "failures" 2) }}
{{- $_ := set $pod "mounts" (list (dict "name" "cache" "mountPath" "/cache")) }}
{{- if $cache.existingClaim }}
  {{- $_ := set $pod "volumes" (list (dict "name" "cache" "persistentVolumeClaim" (dict "claimName" $cache.existingClaim))) }}
{{- else if not $cache.persistent }}
  {{- $_ := set $pod "volumes" (list (dict "name" "cache" "emptyDir" (dict "sizeLimit" $cache.size))) }}
{{- end }}
---
# Unlike a Deployment, this gives each pod a cache of its own, and needs no spare GPU for an update.
apiVersion: apps/v1
kind: StatefulSet
{{ include "spillway.metadata" $part }}
spec:
  {{- include "spillway.replicas" $part | nindent 2 }}
  serviceName: {{ include "spillway.fullname" $ }}-metrics
  podManagementPolicy: Parallel
  template: {{- include "spillway.pod" (merge $pod $part) | nindent 4 }}
  {{- if not $pod.volumes }}
  volumeClaimTemplates:
    - metadata: {name: cache}
      spec:
        accessModes: [ReadWriteOnce]
        resources: {requests: {storage: {{ quote $cache.size }}}}
        {{- with $cache.storageClassName }}
        storageClassName: {{ quote . }}
        {{- end }}
  {{- end }}
{{- include "spillway.disruptionBudget" $part }}

{{- $scaling := $settings.autoscaling }}
{{- $requests := mul $scaling.requestsPerWorker (div $count $stages) }}
{{- if and $scaling.enabled (eq (toString $scaling.minReplicas) "0") }}
  {{- if not ($scaling.keda).serverAddress }}
    {{- fail (printf "pool %s has a minReplicas of 0, which takes KEDA: set autoscaling.keda.serverAddress to your Prometheus" $pool) }}
  {{- end }}
  {{- range $pools }}
    {{- if ne .servedModelName $settings.servedModelName }}
      {{- fail (printf "pool %s has a minReplicas of 0, but beside %s the scheduler would forget its model, and no request could start it again: give it a release of its own" $pool .servedModelName) }}
    {{- end }}
  {{- end }}
{{- end }}
{{- if and $scaling.enabled ($scaling.keda).serverAddress }}
  {{- if or $scaling.metrics (not $.Values.monitoring.serviceMonitor.enabled) }}
    {{- fail (printf "pool %s has KEDA ask Prometheus for its requests: enable monitoring.serviceMonitor, and give no autoscaling.metrics" $pool) }}
  {{- end }}
  {{- include "spillway.scaledObject" (merge (dict "requests" $requests "calm" 900) $part) }}
{{- else if $scaling.enabled }}
  {{- $metrics := $scaling.metrics }}
  {{- if not $metrics }}
    {{- if not (and $.Values.monitoring.rules.enabled $.Values.monitoring.serviceMonitor.enabled) }}
      {{- fail (printf "pool %s scales on a recorded metric: enable monitoring.serviceMonitor and monitoring.rules, or give autoscaling.metrics" $pool) }}
    {{- end }}
    {{- $metric := dict "name" "spillway:pool_requests" "selector" (dict "matchLabels" (dict "pool" (include "spillway.name" $part))) }}
    {{- $target := dict "type" "AverageValue" "averageValue" (toString $requests) }}
    {{- $metrics = list (dict "type" "External" "external" (dict "metric" $metric "target" $target)) }}
  {{- end }}
  {{- include "spillway.autoscaler" (merge (dict "metrics" $metrics "calm" 900) $part) }}
{{- end }}
{{- end }}

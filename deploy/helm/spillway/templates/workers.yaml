{{- $vendors := dict
  "nvidia" (dict "flavor" "cuda" "device" "cuda" "resource" "nvidia.com/gpu")
  "amd" (dict "flavor" "rocm" "device" "hip" "resource" "amd.com/gpu")
  "none" (dict "flavor" "cpu" "device" "cpu") }}

{{- range $pool, $settings := include "spillway.pools" . | fromJson }}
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
{{- $args := list
  (print "--model=" $settings.model)
  (print "--served-model-name=" $settings.servedModelName)
  (print "--device=" (join "," $devices))
  (print "--drain-timeout=" (int $settings.drainTimeout))
  (print "--share-weights=" (ternary "on" "off" (gt $count $stages)))
  "--worker-id=$(POD_NAME)" }}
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

{{- $metrics := $settings.autoscaling.metrics }}
{{- if and $settings.autoscaling.enabled (not $metrics) }}
  {{- if not (and $.Values.monitoring.rules.enabled $.Values.monitoring.serviceMonitor.enabled) }}
    {{- fail (printf "pool %s scales on a recorded metric: enable monitoring.serviceMonitor and monitoring.rules, or give autoscaling.metrics" $pool) }}
  {{- end }}
  {{- $metric := dict "name" "spillway:pool_requests" "selector" (dict "matchLabels" (dict "pool" (include "spillway.name" $part))) }}
  {{- $target := dict "type" "AverageValue" "averageValue" (mul $settings.autoscaling.requestsPerWorker (div $count $stages) | toString) }}
  {{- $metrics = list (dict "type" "External" "external" (dict "metric" $metric "target" $target)) }}
{{- end }}
{{- include "spillway.autoscaler" (merge (dict "metrics" $metrics "calm" 900) $part) }}
{{- end }}

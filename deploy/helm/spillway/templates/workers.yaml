{{- $vendors := dict
  "nvidia" (dict "flavor" "cuda" "device" "cuda:0" "resource" "nvidia.com/gpu")
  "amd" (dict "flavor" "rocm" "device" "hip:0" "resource" "amd.com/gpu")
  "none" (dict "flavor" "cpu" "device" "cpu") }}

{{- range $pool, $settings := include "spillway.pools" . | fromJson }}
{{- $part := dict "root" $ "role" "worker" "kind" "StatefulSet" "pool" $pool "settings" $settings }}
{{- $vendor := get $vendors $settings.gpu }}
{{- $cache := $settings.cache }}

{{- with $vendor.resource }}
  {{- $resource := $settings.gpuResource | default . }}
  {{- range $bound := list "limits" "requests" }}
    {{- $count := dig "resources" $bound $resource 1 $settings | toString }}
    {{- if ne $count "1" }}
      {{- fail (printf "pool %s has %s: %s in resources.%s, but a worker uses one GPU: remove that, and set replicas to use more" $pool $resource $count $bound) }}
    {{- end }}
  {{- end }}
  {{- $_ := mergeOverwrite $settings (dict "resources" (dict "limits" (dict $resource 1))) }}
  {{- $taint := dict "key" . "operator" "Exists" "effect" "NoSchedule" }}
  {{- $_ := set $settings "tolerations" (append ($settings.tolerations | default list) $taint) }}
{{- end }}

{{- $pod := dict "flavor" $vendor.flavor "grace" (add $settings.drainTimeout 10) "secrets" (dict "HF_TOKEN" $.Values.hubToken) }}
{{- $_ := set $pod "args" (list
  (print "--model=" $settings.model)
  (print "--served-model-name=" $settings.servedModelName)
  (print "--device=" $vendor.device)
  (print "--drain-timeout=" (int $settings.drainTimeout))
  "--worker-id=$(POD_NAME)") }}
{{- $_ := set $pod "readiness" (dict "path" "/readyz" "port" "metrics" "failures" 2) }}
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
  {{- $target := dict "type" "AverageValue" "averageValue" (toString $settings.autoscaling.requestsPerWorker) }}
  {{- $metrics = list (dict "type" "External" "external" (dict "metric" $metric "target" $target)) }}
{{- end }}
{{- include "spillway.autoscaler" (merge (dict "metrics" $metrics "calm" 900) $part) }}
{{- end }}

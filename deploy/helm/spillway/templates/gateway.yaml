{{- $settings := .Values.gateway }}
{{- $anonymous := include "spillway.isAnonymous" . }}
{{- if and $anonymous (ne $settings.service.type "ClusterIP") (not $settings.service.allowAnonymous) }}
{{- fail (printf "a %s Service with no API key would open the models to anyone: set apiKey.existingSecret, or gateway.service.allowAnonymous" $settings.service.type) }}
{{- end }}
{{- $part := dict "root" . "role" "gateway" "kind" "Deployment" "settings" $settings }}
{{- $pod := dict "flavor" "cpu" "ports" (dict "http" 1919) "grace" (add $settings.drainDelay $settings.drainTimeout 10) }}
{{- /* A gateway checks the Host of browsers, and of callers on loopback such as a mesh's sidecar. */}}
{{- $service := printf "%s.%s" (include "spillway.name" $part) .Release.Namespace }}
{{- $hosts := list $service (print $service ".svc") (ternary $settings.ingress.host "" $settings.ingress.enabled) }}
{{- $args := list
  (print "--allow-host=" (compact $hosts | join ","))
  (print "--drain-delay=" (int $settings.drainDelay))
  (print "--drain-timeout=" (int $settings.drainTimeout)) }}
{{- if $anonymous }}
  {{- $args = append $args "--allow-anonymous" }}
{{- end }}
{{- if $settings.sharePrefixCache }}
  {{- $args = append $args "--share-prefix-cache" }}
{{- end }}
{{- with $settings.defaultModel }}
  {{- $models := list }}
  {{- range include "spillway.pools" $ | fromJson }}{{ $models = append $models .servedModelName }}{{ end }}
  {{- if not (has . $models) }}
    {{- fail (printf "gateway.defaultModel is %q, but the pools serve %s" . (uniq $models | join ", ")) }}
  {{- end }}
  {{- $args = append $args (print "--default-model=" .) }}
{{- end }}
{{- $_ := set $pod "args" $args }}
{{- $key := dict "name" (include "spillway.apiKeySecret" .) "key" .Values.apiKey.key }}
{{- $_ := set $pod "secrets" (dict "SPILLWAY_API_KEY" $key) }}
{{- /* Six failures outlast a Lease, so that gateways stay in the Service while a standby takes over. */}}
{{- $_ := set $pod "readiness" (dict "path" "/readyz" "port" "http" "failures" 6) }}
{{- if include "spillway.scalesToZero" . }}
  {{- /* With no worker /readyz fails, and the request that is to start one must still find a gateway in the Service. */}}
  {{- $_ := set $pod.readiness "path" "/livez" }}
{{- end }}
apiVersion: apps/v1
kind: Deployment
{{ include "spillway.metadata" $part }}
spec:
  {{- include "spillway.replicas" $part | nindent 2 }}
  strategy:
    rollingUpdate: {maxUnavailable: 0, maxSurge: 1}
  template: {{- include "spillway.pod" (merge $pod $part) | nindent 4 }}
---
apiVersion: v1
kind: Service
{{ include "spillway.metadata" (merge (pick $settings.service "annotations") $part) }}
spec:
  type: {{ $settings.service.type }}
  selector: {{- include "spillway.selector" $part | nindent 4 }}
  ports:
    - {name: http, port: {{ $settings.service.port }}, targetPort: http}
{{- include "spillway.disruptionBudget" $part }}
{{- $target := dict "type" "Utilization" "averageUtilization" $settings.autoscaling.cpuUtilization }}
{{- $metrics := list (dict "type" "Resource" "resource" (dict "name" "cpu" "target" $target)) }}
{{- include "spillway.autoscaler" (merge (dict "metrics" $metrics "calm" 300) $part) }}

{{- if .Values.networkPolicy.enabled }}
{{- $own := list (dict "podSelector" (dict "matchLabels" (include "spillway.selector" (dict "root" .) | fromYaml))) }}
{{- /* The first policy selects every pod of the release, and so shuts out whatever none of these lets in. */}}
{{- $policies := list
  (dict "port" 9090 "from" .Values.networkPolicy.metricsFrom "suffix" "metrics")
  (dict "port" 1919 "from" .Values.networkPolicy.gatewayFrom "role" "gateway")
  (dict "port" 1920 "from" $own "role" "scheduler") }}
{{- range $pool, $settings := include "spillway.pools" . | fromJson }}
{{- if gt (int $settings.podsPerGroup) 1 }}
  {{- $part := dict "root" $ "role" "worker" "pool" $pool }}
  {{- $peers := list (dict "podSelector" (dict "matchLabels" (include "spillway.selector" $part | fromYaml))) }}
  {{- $policies = append $policies (merge (dict "port" 1921 "ports" (int $settings.devices) "from" $peers) $part) }}
{{- end }}
{{- end }}
{{- range $policies }}
{{- $part := set . "root" $ }}
---
apiVersion: networking.k8s.io/v1
kind: NetworkPolicy
{{ include "spillway.metadata" $part }}
spec:
  podSelector:
    matchLabels: {{- include "spillway.selector" $part | nindent 6 }}
  policyTypes: [Ingress]
  ingress:
    - ports:
        {{- range $offset := until (.ports | default 1) }}
        - {port: {{ add $part.port $offset }}, protocol: TCP}
        {{- end }}
      {{- with .from }}
      from: {{- toYaml . | nindent 8 }}
      {{- end }}
{{- end }}
{{- end }}

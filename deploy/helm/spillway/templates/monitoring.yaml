{{- $release := dict "root" . }}
apiVersion: v1
kind: Service
{{ include "spillway.metadata" (dict "root" . "role" "metrics") }}
spec:
  clusterIP: None
  # An unready pod's metrics say what is wrong with it.
  publishNotReadyAddresses: true
  selector: {{- include "spillway.selector" $release | nindent 4 }}
  ports:
    - {name: metrics, port: 9090, targetPort: metrics}

{{- with .Values.monitoring.serviceMonitor }}
{{- if .enabled }}
---
apiVersion: monitoring.coreos.com/v1
kind: ServiceMonitor
{{ include "spillway.metadata" (dict "root" $ "labels" .labels) }}
spec:
  selector:
    matchLabels: {{- include "spillway.selector" (dict "root" $ "role" "metrics") | nindent 6 }}
  jobLabel: app.kubernetes.io/name
  endpoints:
    - {port: metrics, path: /metrics, interval: {{ .interval }}}
{{- end }}
{{- end }}

{{- with .Values.monitoring.rules }}
{{- if .enabled }}
{{- /* Each release alerts on itself alone. */}}
{{- $groups := ($.Files.Get "monitoring/alerts.yaml" | replace "job=\"spillway\"" (include "spillway.scope" $) | fromYaml).groups }}
{{- range (first $groups).rules }}
  {{- if and (has .alert (list "SpillwayNoWorkers" "SpillwayModelUnavailable")) (include "spillway.scalesToZero" $) }}
    {{- $_ := set . "expr" (printf "(%s) and on () (%s) > 0" (trim .expr) (include "spillway.demand" $release)) }}
  {{- end }}
{{- end }}
---
apiVersion: monitoring.coreos.com/v1
kind: PrometheusRule
{{ include "spillway.metadata" (dict "root" $ "labels" .labels) }}
spec:
  groups:
    {{- $groups | toYaml | nindent 4 }}
    # An autoscaler selects by label, and a model's name is seldom a legal label value.
    - name: spillway-pools
      rules:
        {{- range $pool, $settings := include "spillway.pools" $ | fromJson }}
        - record: spillway:pool_requests
          expr: {{ include "spillway.poolRequests" (dict "root" $ "settings" $settings) | quote }}
          labels: {pool: {{ include "spillway.name" (dict "root" $ "role" "worker" "pool" $pool) }}}
        {{- end }}
{{- end }}
{{- end }}

{{- with .Values.monitoring.dashboard }}
{{- if .enabled }}
---
apiVersion: v1
kind: ConfigMap
{{ include "spillway.metadata" (dict "root" $ "suffix" "dashboard" "labels" .labels) }}
data:
  spillway.json: {{ $.Files.Get "monitoring/dashboard.json" | quote }}
{{- end }}
{{- end }}

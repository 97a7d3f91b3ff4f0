{{/* These take a part with its `settings`. */}}

{{/* This also takes the workload's `kind`, if it can be autoscaled. */}}
{{- define "spillway.replicas" -}}
{{- if not (dig "autoscaling" "enabled" false .settings) -}}
replicas: {{ .settings.replicas }}
{{ else -}}
{{- /* An upgrade that drops the field would leave one pod, so it repeats the present count. */ -}}
{{- $count := lookup "apps/v1" .kind .root.Release.Namespace (include "spillway.name" .) | dig "spec" "replicas" -1 | int -}}
{{- if ge $count (min 1 .settings.autoscaling.minReplicas) -}}
replicas: {{ $count }}
{{ end -}}
{{- end -}}
selector:
  matchLabels: {{- include "spillway.selector" . | nindent 4 }}
{{- end }}

{{- define "spillway.disruptionBudget" -}}
{{- if .settings.disruptionBudget.enabled }}
---
apiVersion: policy/v1
kind: PodDisruptionBudget
{{ include "spillway.metadata" . }}
spec:
  maxUnavailable: {{ .settings.disruptionBudget.maxUnavailable }}
  # A pod that cannot serve must not hold up the repair of its node.
  unhealthyPodEvictionPolicy: AlwaysAllow
  selector:
    matchLabels: {{- include "spillway.selector" . | nindent 6 }}
{{- end }}
{{- end }}

{{/* This also takes the `kind` to scale, its `metrics`, and the seconds of `calm` before it shrinks. */}}
{{- define "spillway.autoscaler" -}}
{{- if .settings.autoscaling.enabled }}
---
apiVersion: autoscaling/v2
kind: HorizontalPodAutoscaler
{{ include "spillway.metadata" . }}
spec:
  scaleTargetRef: {apiVersion: apps/v1, kind: {{ .kind }}, name: {{ include "spillway.name" . }}}
  minReplicas: {{ .settings.autoscaling.minReplicas }}
  maxReplicas: {{ .settings.autoscaling.maxReplicas }}
  metrics: {{- toYaml .metrics | nindent 4 }}
  behavior: {{- include "spillway.behavior" . | nindent 4 }}
{{- end }}
{{- end }}

{{- define "spillway.behavior" -}}
scaleDown:
  stabilizationWindowSeconds: {{ .calm }}
  policies: [{type: Pods, value: 1, periodSeconds: 60}]
{{- end }}

{{/* KEDA's autoscaler for a pool. This also takes `calm`, and the `requests` that a pod should have. */}}
{{- define "spillway.scaledObject" -}}
{{- $scaling := .settings.autoscaling -}}
{{- $query := include (ternary "spillway.demand" "spillway.poolRequests" (eq (toString $scaling.minReplicas) "0")) . }}
---
apiVersion: keda.sh/v1alpha1
kind: ScaledObject
{{ include "spillway.metadata" . }}
spec:
  scaleTargetRef: {apiVersion: apps/v1, kind: {{ .kind }}, name: {{ include "spillway.name" . }}}
  minReplicaCount: {{ $scaling.minReplicas }}
  maxReplicaCount: {{ $scaling.maxReplicas }}
  pollingInterval: 5
  cooldownPeriod: {{ .calm }}
  # A new pool keeps its first pod, from which the scheduler learns the model.
  initialCooldownPeriod: {{ .calm }}
  advanced:
    horizontalPodAutoscalerConfig:
      behavior: {{- include "spillway.behavior" . | nindent 8 }}
  triggers:
    - type: prometheus
      {{- /* No answer means that Prometheus has lost the scheduler, not that the pool is idle. */}}
      {{- $own := dict "query" $query "threshold" (toString .requests) "ignoreNullValues" "false" }}
      metadata: {{- merge $own (pick $scaling.keda "serverAddress" "authModes") | toYaml | nindent 8 }}
      {{- with $scaling.keda.authenticationRef }}
      authenticationRef: {{ toJson . }}
      {{- end }}
{{- end }}

{{/* PromQL for the running and queued requests of a pool's model. */}}
{{- define "spillway.poolRequests" -}}
{{- $series := printf "{%s, model=%q}" (include "spillway.scope" .root) .settings.servedModelName -}}
sum by (namespace) (spillway_running_requests{{ $series }} + spillway_queued_requests{{ $series }})
{{- end }}

{{/*
PromQL for the requests of a release that scales to zero, and so has one model. A scheduler that no worker has told of the
model queues nothing, so a request that was turned away for that counts too. So does a worker that is still loading.
*/}}
{{- define "spillway.demand" -}}
{{- $scope := include "spillway.scope" .root -}}
{{- $refused := printf "sum(increase(spillway_requests_total{%s, model=\"\", outcome=\"unavailable\"}[5m]))" $scope -}}
{{- $loading := printf "sum(spillway_workers{%s, health=\"loading\"})" $scope -}}
sum(spillway_running_requests{ {{- $scope -}} } + spillway_queued_requests{ {{- $scope -}} }) > 0 or {{ $refused }} + {{ $loading }} > bool 0
{{- end }}

{{/* The next two take the chart's context. This gives the label matchers of the release's own series. */}}
{{- define "spillway.scope" -}}
job="spillway", namespace={{ quote .Release.Namespace }}, service="{{ include "spillway.fullname" . }}-metrics"
{{- end }}

{{/* Gives "true" if a pool may be left with no pod. */}}
{{- define "spillway.scalesToZero" -}}
{{- range include "spillway.pools" . | fromJson }}{{ if and .autoscaling.enabled (eq (toString .autoscaling.minReplicas) "0") }}true{{ end }}{{ end -}}
{{- end }}

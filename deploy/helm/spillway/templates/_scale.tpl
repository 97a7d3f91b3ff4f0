{{/* These take a part with its `settings`. */}}

{{/* This also takes the workload's `kind`, if it can be autoscaled. */}}
{{- define "spillway.replicas" -}}
{{- if not (dig "autoscaling" "enabled" false .settings) -}}
replicas: {{ .settings.replicas }}
{{ else -}}
{{- /* An upgrade that drops the field would leave one pod, so it repeats the present count. */ -}}
{{- with lookup "apps/v1" .kind .root.Release.Namespace (include "spillway.name" .) | dig "spec" "replicas" 0 -}}
replicas: {{ . }}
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
  behavior:
    scaleDown:
      stabilizationWindowSeconds: {{ .calm }}
      policies: [{type: Pods, value: 1, periodSeconds: 60}]
{{- end }}
{{- end }}

{{/* Short enough that a pool's pods and their revisions fit in a label. */}}
{{- define "spillway.fullname" -}}
{{- $name := ternary .Release.Name (printf "%s-spillway" .Release.Name) (contains "spillway" .Release.Name) -}}
{{- $name = .Values.fullnameOverride | default $name | replace "." "-" -}}
{{- if regexMatch "^[0-9]" $name }}{{ $name = printf "r%s" $name }}{{ end -}}
{{- if gt (len $name) 28 }}{{ $name = printf "%s-%s" (trunc 21 $name) (sha256sum $name | trunc 6) }}{{ end -}}
{{- $name -}}
{{- end }}

{{/*
The helpers that follow take a part of the release: a dict of `root` (the chart's context), and perhaps `role` and
`pool`.
*/}}

{{- define "spillway.name" -}}
{{- list (include "spillway.fullname" .root) .role .pool | compact | join "-" -}}
{{- end }}

{{- define "spillway.selector" -}}
app.kubernetes.io/name: spillway
app.kubernetes.io/instance: {{ quote .root.Release.Name }}
{{- with .role }}
app.kubernetes.io/component: {{ . }}
{{- end }}
{{- with .pool }}
spillway/pool: {{ quote . }}
{{- end }}
{{- end }}

{{/* An object's metadata. `suffix` ends its name, and `labels` and `annotations` are added. */}}
{{- define "spillway.metadata" -}}
{{- $own := dict "app.kubernetes.io/version" .root.Chart.AppVersion "app.kubernetes.io/managed-by" .root.Release.Service -}}
metadata:
  name: {{ list (include "spillway.name" .) .suffix | compact | join "-" }}
  namespace: {{ quote .root.Release.Namespace }}
  labels: {{- merge (include "spillway.selector" . | fromYaml) $own (.labels | default dict) | toYaml | nindent 4 }}
  {{- with .annotations }}
  annotations: {{- toYaml . | nindent 4 }}
  {{- end }}
{{- end }}

{{/* Takes the chart's context, and gives each pool's settings by name, with the defaults and `podsPerGroup` filled in. */}}
{{- define "spillway.pools" -}}
{{- $pools := dict -}}
{{- range $name, $own := .Values.pools | default (dict "default" dict) -}}
  {{- $pool := mergeOverwrite (deepCopy $.Values.worker) (deepCopy $own) -}}
  {{- range list "devices" "pipelineParallelSize" }}{{ $_ := set $pool . (get $pool . | default 1) }}{{ end -}}
  {{- $_ := set $pool "podsPerGroup" (max 1 (div $pool.pipelineParallelSize $pool.devices)) -}}
  {{- $usual := ternary (base $pool.model) $pool.model (hasPrefix "/" $pool.model) -}}
  {{- $_ := set $pools $name (set $pool "servedModelName" ($pool.servedModelName | default $usual)) -}}
{{- end -}}
{{- toJson $pools -}}
{{- end }}

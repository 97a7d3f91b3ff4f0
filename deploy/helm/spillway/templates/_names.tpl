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

{{/* An object's metadata. `suffix` ends its name, `name` replaces that, and `labels` and `annotations` are added. */}}
{{- define "spillway.metadata" -}}
{{- $own := dict "app.kubernetes.io/version" .root.Chart.AppVersion "app.kubernetes.io/managed-by" .root.Release.Service -}}
metadata:
  name: {{ .name | default (list (include "spillway.name" .) .suffix | compact | join "-") | quote }}
  namespace: {{ quote .root.Release.Namespace }}
  labels: {{- merge (include "spillway.selector" . | fromYaml) $own (.labels | default dict) (.root.Values.commonLabels | default dict) | toYaml | nindent 4 }}
  {{- with .annotations }}
  annotations: {{- toYaml . | nindent 4 }}
  {{- end }}
{{- end }}

{{/* Takes the chart's context, and gives each pool's settings by name, with the defaults and `podsPerGroup` filled in. */}}
{{- define "spillway.pools" -}}
{{- $pools := dict -}}
{{- range $name, $own := .Values.pools | default (dict "default" dict) -}}
  {{- $pool := mergeOverwrite (deepCopy $.Values.worker) (deepCopy $own) -}}
  {{- if and $pool.revision (ne $pool.model $.Values.worker.model) (not (hasKey $own "revision")) -}}
    {{- fail (printf "pool %s has its own model, so worker.revision is not its commit: give it a revision, or \"\"" $name) -}}
  {{- end -}}
  {{- /* Merged, the digest in `worker` would win over a pool's tag. */ -}}
  {{- if hasKey $own "image" -}}
    {{- $_ := set $pool "image" $own.image -}}
  {{- else if and (ne $pool.gpu $.Values.worker.gpu) (or ($pool.image).tag ($pool.image).digest) -}}
    {{- fail (printf "pool %s has its own kind of gpu, which worker.image is not for: give it an image, or {}" $name) -}}
  {{- end -}}
  {{- range list "devices" "pipelineParallelSize" }}{{ $_ := set $pool . (get $pool . | default 1) }}{{ end -}}
  {{- $_ := set $pool "podsPerGroup" (max 1 (div $pool.pipelineParallelSize $pool.devices)) -}}
  {{- $usual := ternary (base $pool.model) $pool.model (hasPrefix "/" $pool.model) -}}
  {{- $_ := set $pools $name (set $pool "servedModelName" ($pool.servedModelName | default $usual)) -}}
{{- end -}}
{{- toJson $pools -}}
{{- end }}

{{/* Takes the chart's context, and gives the account of gateways and workers, or nothing for the namespace's default. */}}
{{- define "spillway.serviceAccount" -}}
{{- $account := .Values.serviceAccount | default dict -}}
{{- $account.name | default (ternary (include "spillway.fullname" .) "" (not (empty $account.create))) -}}
{{- end }}

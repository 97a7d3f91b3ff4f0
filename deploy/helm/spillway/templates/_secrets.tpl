{{/*
Each takes the chart's context, and gives the name of a Secret, or nothing where the release does without. A switch that
is missing, as after `helm upgrade --reuse-values`, counts as on.
*/}}

{{- define "spillway.tokenSecret" -}}
{{- if .Values.clusterToken.enabled -}}
{{- .Values.clusterToken.existingSecret | default (printf "%s-token" (include "spillway.fullname" .)) -}}
{{- end -}}
{{- end }}

{{- define "spillway.tlsSecret" -}}
{{- if dig "enabled" true .Values.tls -}}
{{- .Values.tls.existingSecret | default (printf "%s-cluster-tls" (include "spillway.fullname" .)) -}}
{{- end -}}
{{- end }}

{{- define "spillway.apiKeySecret" -}}
{{- $gateway := .Values.gateway -}}
{{- $anonymous := or $gateway.service.allowAnonymous (and $gateway.ingress.enabled $gateway.ingress.allowAnonymous) -}}
{{- if .Values.apiKey.existingSecret -}}
{{- .Values.apiKey.existingSecret -}}
{{- else if and (dig "enabled" true .Values.apiKey) (not $anonymous) (not (include "spillway.hasOwnKey" .)) -}}
{{- include "spillway.fullname" . }}-api-key
{{- end -}}
{{- end }}

{{/* Gives "true" if the gateway's own env or args hold its keys. */}}
{{- define "spillway.hasOwnKey" -}}
{{- $found := include "spillway.hasVariable" (list .Values.gateway "SPILLWAY_API_KEY") -}}
{{- range .Values.gateway.args }}{{ $found = or $found (regexMatch "^--api-key(=|$)" .) }}{{ end -}}
{{- if $found }}true{{ end -}}
{{- end }}

{{/* Gives "true" if the gateways ask for no key. */}}
{{- define "spillway.isAnonymous" -}}
{{- if not (or (include "spillway.apiKeySecret" .) (include "spillway.hasOwnKey" .)) }}true{{ end -}}
{{- end }}

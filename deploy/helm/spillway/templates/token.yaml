{{- $token := .Values.clusterToken }}
{{- if not (or $token.enabled .Values.tls.existingSecret) }}
{{- fail "the roles need a way to know each other: set clusterToken.enabled or tls.existingSecret" }}
{{- end }}
{{- if and $token.enabled (not $token.existingSecret) }}
{{- /* A new token would split the old pods from the new ones during an upgrade. */}}
{{- $present := lookup "v1" "Secret" .Release.Namespace (printf "%s-token" (include "spillway.fullname" .)) }}
apiVersion: v1
kind: Secret
{{ include "spillway.metadata" (dict "root" . "suffix" "token") }}
data:
  {{ quote $token.key }}: {{ dig "data" $token.key (randAlphaNum 43 | b64enc) $present | quote }}
{{- end }}

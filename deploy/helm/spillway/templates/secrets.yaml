{{- /* An upgrade repeats what the cluster holds. New secrets would lock clients out, and split old pods from new ones. */}}
{{- $token := include "spillway.tokenSecret" . }}
{{- $tls := include "spillway.tlsSecret" . }}
{{- if not (or $token $tls) }}
{{- fail "the roles need a way to know each other: set clusterToken.enabled or tls.enabled" }}
{{- end }}
{{- range $name := list "apiKey" "tls" }}
{{- $settings := get $.Values $name }}
{{- if and $settings.existingSecret (not (dig "enabled" true $settings)) }}
{{- fail (printf "%s.existingSecret is set, but %s.enabled is false: remove one" $name $name) }}
{{- end }}
{{- end }}

{{- range list
  (dict "suffix" "token" "name" $token "settings" .Values.clusterToken)
  (dict "suffix" "api-key" "name" (include "spillway.apiKeySecret" .) "settings" .Values.apiKey) }}
{{- if and .name (not .settings.existingSecret) }}
{{- $present := lookup "v1" "Secret" $.Release.Namespace .name }}
---
apiVersion: v1
kind: Secret
{{ include "spillway.metadata" (dict "root" $ "suffix" .suffix) }}
data:
  {{ quote .settings.key }}: {{ dig "data" .settings.key (randAlphaNum 43 | b64enc) $present | quote }}
{{- end }}
{{- end }}

{{- if and $tls (not .Values.tls.existingSecret) }}
{{- $data := lookup "v1" "Secret" .Release.Namespace $tls | dig "data" dict }}
{{- if not $data }}
  {{- /* One certificate serves every pod and any later pool. The authority's key is not kept, so it signs no other. */}}
  {{- $name := include "spillway.fullname" . }}
  {{- $hosts := list (print $name "-scheduler") (printf "*.%s-metrics.%s.svc" $name .Release.Namespace) }}
  {{- $authority := genCA (print $name "-ca") 3650 }}
  {{- $pair := genSignedCert $name (list "127.0.0.1" "::1") $hosts 3650 $authority }}
  {{- $data = dict "tls.crt" (b64enc $pair.Cert) "tls.key" (b64enc $pair.Key) "ca.crt" (b64enc $authority.Cert) }}
{{- end }}
---
apiVersion: v1
kind: Secret
{{ include "spillway.metadata" (dict "root" . "suffix" "cluster-tls") }}
type: kubernetes.io/tls
data: {{- toYaml $data | nindent 2 }}
{{- end }}

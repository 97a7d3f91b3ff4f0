{{- with .Values.serviceAccount }}
{{- if .create }}
apiVersion: v1
kind: ServiceAccount
{{ include "spillway.metadata" (dict "root" $ "name" (include "spillway.serviceAccount" $) "annotations" .annotations) }}
{{- else if .annotations }}
{{- fail "serviceAccount.annotations would have no effect: set serviceAccount.create" }}
{{- end }}
{{- end }}

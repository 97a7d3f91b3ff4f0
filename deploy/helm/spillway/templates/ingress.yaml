{{- $ingress := .Values.gateway.ingress }}
{{- if $ingress.enabled }}
{{- if and (include "spillway.isAnonymous" .) (not $ingress.allowAnonymous) }}
{{- fail "an Ingress with no API key would open the models to anyone: set apiKey.existingSecret, or gateway.ingress.allowAnonymous" }}
{{- end }}
{{- $part := dict "root" . "role" "gateway" "annotations" $ingress.annotations }}
{{- $host := required "an Ingress needs gateway.ingress.host" $ingress.host }}
apiVersion: networking.k8s.io/v1
kind: Ingress
{{ include "spillway.metadata" $part }}
spec:
  {{- with $ingress.className }}
  ingressClassName: {{ quote . }}
  {{- end }}
  {{- with $ingress.tlsSecret }}
  tls:
    - {hosts: [{{ quote $host }}], secretName: {{ quote . }}}
  {{- end }}
  rules:
    - host: {{ quote $host }}
      http:
        paths:
          - path: /
            pathType: Prefix
            backend:
              service: {name: {{ include "spillway.name" $part }}, port: {name: http}}
{{- end }}

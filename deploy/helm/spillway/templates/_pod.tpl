{{/*
A role's pod template. Besides the part, it takes `settings` (the role's values), and from the role's own template:
`flavor` (of the image), `args`, `ports`, `grace` (seconds to stop), `readiness`, and perhaps `secrets` (a
`name` and a `key` for each variable), `env`, `volumes`, `mounts`, `capabilities`, `serviceAccount` (one whose token it
needs) and `pull` (the arguments of a `spillway pull` to run first).
*/}}
{{- define "spillway.pod" -}}
{{- $values := .root.Values -}}
{{- $settings := .settings -}}
metadata:
  labels: {{- merge (include "spillway.selector" . | fromYaml) ($settings.podLabels | default dict) ($values.commonLabels | default dict) | toYaml | nindent 4 }}
  {{- with $settings.podAnnotations }}
  annotations: {{- toYaml . | nindent 4 }}
  {{- end }}
spec:
  enableServiceLinks: false
  automountServiceAccountToken: {{ not (empty (or .serviceAccount ($values.serviceAccount).automountToken)) }}
  {{- with or .serviceAccount $settings.serviceAccountName (include "spillway.serviceAccount" .root) }}
  serviceAccountName: {{ quote . }}
  {{- end }}
  terminationGracePeriodSeconds: {{ .grace }}
  securityContext: {{- merge (pick $settings "supplementalGroups") $values.podSecurityContext | toYaml | nindent 4 }}
  {{- with $values.image.pullSecrets }}
  imagePullSecrets: {{- toYaml . | nindent 4 }}
  {{- end }}
  {{- with pick $settings "nodeSelector" "tolerations" "affinity" "priorityClassName" "runtimeClassName" }}
  {{- toYaml . | nindent 2 }}
  {{- end }}
  topologySpreadConstraints:
    {{- with $settings.topologySpreadConstraints }}
    {{- toYaml . | nindent 4 }}
    {{- else }}
    - maxSkew: 1
      topologyKey: kubernetes.io/hostname
      whenUnsatisfiable: ScheduleAnyway
      labelSelector:
        matchLabels: {{- include "spillway.selector" . | nindent 10 }}
    {{- end }}
  {{- $first := $settings.initContainers | default list }}
  {{- with .pull }}
    {{- $shared := pick (include "spillway.container" $ | fromYaml) "image" "imagePullPolicy" "env" "envFrom" "resources" "securityContext" "terminationMessagePolicy" "volumeMounts" }}
    {{- $first = append $first (merge (dict "name" "pull" "args" (concat (list "pull" (print "--log-format=" $values.logFormat)) .)) $shared) }}
  {{- end }}
  {{- with $first }}
  initContainers: {{- toYaml . | nindent 4 }}
  {{- end }}
  containers:
    - {{ include "spillway.container" . | indent 6 | trim }}
    {{- range $settings.extraContainers }}
    - {{ toJson . }}
    {{- end }}
  volumes:
    - {name: tmp, emptyDir: {}}
    {{- with include "spillway.tlsSecret" .root }}
    - {name: tls, secret: {secretName: {{ quote . }}}}
    {{- end }}
    {{- range concat (.volumes | default list) ($settings.volumes | default list) }}
    - {{ toJson . }}
    {{- end }}
{{- end }}

{{- define "spillway.image" -}}
{{- $all := .root.Values.image -}}
{{- $own := .settings.image | default dict -}}
{{- $repository := $own.repository | default $all.repository -}}
{{- if regexMatch "[:@][^/]*$" $repository -}}
{{- fail (printf "image.repository %q has a tag or a digest: leave it out, and set image.version, to which the chart adds -cpu, -cuda or -rocm, or the %s's image.tag or image.digest" $repository .role) -}}
{{- end -}}
{{- $tag := $own.tag | default (printf "%s-%s" ($all.version | default .root.Chart.AppVersion) .flavor) -}}
{{- list (print $repository ":" $tag) $own.digest | compact | join "@" -}}
{{- end }}

{{- define "spillway.container" -}}
{{- $values := .root.Values -}}
{{- $tls := include "spillway.tlsSecret" .root -}}
{{- range .settings.args -}}
{{- if regexMatch "^\\s*--?[a-zA-Z][-\\w]*\\s" . -}}
{{- fail (printf "%q in the %s's args would be one argument: write --flag=value, or two items" . $.role) -}}
{{- end -}}
{{- if regexMatch "^--model(-path)?(=|$)" . -}}
{{- fail (printf "%q in the %s's args would be a second --model: set the pool's model instead" . $.role) -}}
{{- end -}}
{{- end -}}
{{- $args := list (print "--host=" $values.host) -}}
{{- range .ports -}}
{{- $args = append $args (print "--port=" .) -}}
{{- end -}}
{{- $args = concat $args (list "--metrics-port=9090" (print "--log-level=" $values.logLevel) (print "--log-format=" $values.logFormat)) -}}
{{- with $values.otlpEndpoint -}}
{{- $args = append $args (print "--otlp-endpoint=" .) -}}
{{- end -}}
{{- if ne .role "scheduler" -}}
{{- $args = append $args (printf "--scheduler=%s-scheduler:1920" (include "spillway.fullname" .root)) -}}
{{- end -}}
{{- if $tls -}}
{{- $args = concat $args (list "--tls-cert=/etc/spillway/tls/tls.crt" "--tls-key=/etc/spillway/tls/tls.key" "--tls-ca=/etc/spillway/tls/ca.crt") -}}
{{- end -}}
{{- $args = concat $args .args (.settings.args | default list) -}}
{{- /* A flag wins over its variable, without a word. */ -}}
{{- range $variable := .settings.env -}}
{{- range $args -}}
{{- $flag := regexFind "^--[-a-z0-9]+" . -}}
{{- if eq (toString $variable.name) (print "SPILLWAY_" (trimPrefix "--" $flag | replace "-" "_" | upper)) -}}
{{- fail (printf "%s in the %s's env would have no effect, since the pod is given %s: set the chart's value for that flag instead" $variable.name $.role $flag) -}}
{{- end -}}
{{- end -}}
{{- end -}}
name: {{ .role }}
image: {{ include "spillway.image" . | quote }}
imagePullPolicy: {{ $values.image.pullPolicy }}
args:
  - {{ .role }}
  {{- range $args }}
  - {{ quote . }}
  {{- end }}
env:
  - {name: POD_NAME, valueFrom: {fieldRef: {fieldPath: metadata.name}}}
  {{- if hasKey (.ports | default dict) "stage" }}
  - {name: POD_IP, valueFrom: {fieldRef: {fieldPath: status.podIP}}}
  {{- end }}
  {{- $token := dict "name" (include "spillway.tokenSecret" .root) "key" $values.clusterToken.key }}
  {{- range $variable, $from := merge (dict "SPILLWAY_CLUSTER_TOKEN" $token) (.secrets | default dict) }}
  {{- if $from.name }}
  - {name: {{ $variable }}, valueFrom: {secretKeyRef: {{ toJson $from }}}}
  {{- end }}
  {{- end }}
  {{- if and $values.otlpEndpoint (not (include "spillway.hasVariable" (list .settings "OTEL_RESOURCE_ATTRIBUTES"))) }}
  - name: OTEL_RESOURCE_ATTRIBUTES
    value: service.instance.id={{ .root.Release.Namespace }}.$(POD_NAME).{{ .role }},k8s.namespace.name={{ .root.Release.Namespace }},k8s.pod.name=$(POD_NAME)
  {{- end }}
  {{- with concat (.env | default list) (.settings.env | default list) }}
  {{- toYaml . | nindent 2 }}
  {{- end }}
{{- with .settings.envFrom }}
envFrom: {{- toYaml . | nindent 2 }}
{{- end }}
ports:
  - {name: metrics, containerPort: 9090}
  {{- range $name, $port := .ports }}
  - {name: {{ $name }}, containerPort: {{ $port }}}
  {{- end }}
# /livez says that the process works, not that it can serve. So a worker is never
# restarted because it is loading, or has no usable kernel.
startupProbe:
  httpGet: {path: /livez, port: metrics}
  periodSeconds: 2
  timeoutSeconds: 2
  failureThreshold: 60
livenessProbe:
  httpGet: {path: /livez, port: metrics}
  periodSeconds: 10
  timeoutSeconds: 5
  failureThreshold: 6
readinessProbe:
  httpGet: {path: {{ .readiness.path }}, port: {{ .readiness.port }}}
  periodSeconds: 5
  timeoutSeconds: 3
  failureThreshold: {{ .readiness.failures }}
resources: {{- toYaml .settings.resources | nindent 2 }}
{{- $security := deepCopy ($values.securityContext | default dict) }}
{{- with .capabilities }}
  {{- $added := concat (($security.capabilities).add | default list) . | uniq }}
  {{- $security = mergeOverwrite $security (dict "capabilities" (dict "add" $added)) }}
{{- end }}
securityContext: {{- toYaml $security | nindent 2 }}
terminationMessagePolicy: FallbackToLogsOnError
volumeMounts:
  - {name: tmp, mountPath: /tmp}
  {{- if $tls }}
  - {name: tls, mountPath: /etc/spillway/tls, readOnly: true}
  {{- end }}
  {{- range concat (.mounts | default list) (.settings.volumeMounts | default list) }}
  - {{ toJson . }}
  {{- end }}
{{- end }}

{{/* Takes a list of a role's settings and a variable's name, and gives "true" if its `env` has that. */}}
{{- define "spillway.hasVariable" -}}
{{- range (first .).env }}{{ if eq (toString .name) (last $) }}true{{ end }}{{ end -}}
{{- end }}

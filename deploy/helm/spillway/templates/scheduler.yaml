{{- $part := dict "root" . "role" "scheduler" "settings" .Values.scheduler }}
{{- $name := include "spillway.name" $part }}
{{- $account := .Values.scheduler.serviceAccountName | default $name }}
{{- $pod := dict "flavor" "cpu" "ports" (dict "grpc" 1920) "grace" 30 "serviceAccount" $account }}
{{- $args := list (print "--lease=" $name) (print "--lease-namespace=" .Release.Namespace) "--lease-identity=$(POD_NAME)" }}
{{- if and (include "spillway.scalesToZero" .) (not (include "spillway.hasVariable" (list .Values.scheduler "SPILLWAY_WORKER_WAIT"))) }}
  {{- /* A request may have to wait for a node, an image and the weights. */}}
  {{- $args = append $args "--worker-wait=900" }}
{{- end }}
{{- $_ := set $pod "args" $args }}
{{- /*
A standby fails /readyz, which would stall rollouts and disruption budgets. So it counts as ready and stays in the
Service, where it turns callers away until they reach the leader.
*/}}
{{- $_ := set $pod "readiness" (dict "path" "/livez" "port" "metrics" "failures" 2) }}
apiVersion: apps/v1
kind: Deployment
{{ include "spillway.metadata" $part }}
spec:
  {{- include "spillway.replicas" $part | nindent 2 }}
  template: {{- include "spillway.pod" (merge $pod $part) | nindent 4 }}
---
apiVersion: v1
kind: Service
{{ include "spillway.metadata" $part }}
spec:
  selector: {{- include "spillway.selector" $part | nindent 4 }}
  ports:
    # A mesh that took this for gRPC would hide a standby's closing of the connection.
    - {name: grpc, port: 1920, targetPort: grpc, appProtocol: tcp}
{{- if not .Values.scheduler.serviceAccountName }}
---
apiVersion: v1
kind: ServiceAccount
{{ include "spillway.metadata" $part }}
{{- end }}
---
apiVersion: rbac.authorization.k8s.io/v1
kind: Role
{{ include "spillway.metadata" $part }}
rules:
  # Kubernetes cannot limit `create` by name.
  - {apiGroups: [coordination.k8s.io], resources: [leases], verbs: [create]}
  - {apiGroups: [coordination.k8s.io], resources: [leases], resourceNames: [{{ $name }}], verbs: [get, update]}
---
apiVersion: rbac.authorization.k8s.io/v1
kind: RoleBinding
{{ include "spillway.metadata" $part }}
roleRef: {apiGroup: rbac.authorization.k8s.io, kind: Role, name: {{ $name }}}
subjects:
  - {kind: ServiceAccount, name: {{ quote $account }}, namespace: {{ quote .Release.Namespace }}}
{{- include "spillway.disruptionBudget" $part }}

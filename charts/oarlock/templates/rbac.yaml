{{- define "oarlock.rules.deployments" -}}
- apiGroups: [oarlock.dev]
  resources: [inferencedeployments]
  verbs: [list, watch]
- apiGroups: [oarlock.dev]
  resources: [inferencedeployments/status, inferencedeployments/finalizers]
  verbs: [update]
- apiGroups: [""]
  resources: [pods]
  verbs: [get, list, watch, create, patch, delete]
- apiGroups: [""]
  resources: [services]
  verbs: [get, list, watch, create, update, delete]
- apiGroups: [networking.k8s.io]
  resources: [networkpolicies]
  verbs: [get, list, watch, create, update, delete]
- apiGroups: [policy]
  resources: [poddisruptionbudgets]
  verbs: [get, list, watch, create, update]
- apiGroups: [apps]
  resources: [controllerrevisions]
  verbs: [get, list, watch, create, update, delete]
- apiGroups: [""]
  resources: [secrets]
  verbs: [create]
- apiGroups: [""]
  resources: [events]
  verbs: [create, list]
- apiGroups: [scheduling.volcano.sh]
  resources: [podgroups]
  verbs: [get, list, create, update, delete]
- apiGroups: [inference.networking.k8s.io]
  resources: [inferencepools]
  verbs: [get, list, create, update, delete]
{{- end }}

{{- define "oarlock.rules.nodes" -}}
- apiGroups: [""]
  resources: [nodes]
  verbs: [list, watch]
{{- end }}

{{- define "oarlock.rules.nodeLeases" -}}
- apiGroups: [coordination.k8s.io]
  resources: [leases]
  verbs: [watch]
{{- end }}

{{- define "oarlock.rules.election" -}}
- apiGroups: [coordination.k8s.io]
  resources: [leases]
  verbs: [create]
- apiGroups: [coordination.k8s.io]
  resources: [leases]
  resourceNames: [oarlock-operator]
  verbs: [get, update]
{{- end -}}

apiVersion: v1
kind: ServiceAccount
{{ include "oarlock.metadata" (list . "oarlock-operator" dict) }}
{{- range .Values.namespaces | default (list "") }}
{{- include "oarlock.grant" (list $ "deployments" . "oarlock.rules.deployments") }}
{{- end }}
{{- include "oarlock.grant" (list . "nodes" "" "oarlock.rules.nodes") }}
{{- include "oarlock.grant" (list . "node-leases" "kube-node-lease" "oarlock.rules.nodeLeases") }}
{{- include "oarlock.grant" (list . "election" .Release.Namespace "oarlock.rules.election") }}
{{- if .Values.rbac.aggregate }}
{{- range $role, $verbs := dict "view" "get, list, watch" "edit" "create, update, patch, delete, deletecollection" }}
---
apiVersion: rbac.authorization.k8s.io/v1
kind: ClusterRole
metadata:
  name: oarlock:{{ $.Release.Namespace }}:{{ $role }}
  labels:
    {{- include "oarlock.labels" $ | nindent 4 }}
    rbac.authorization.k8s.io/aggregate-to-{{ $role }}: "true"
rules:
  - apiGroups: [oarlock.dev]
    resources: [inferencedeployments, inferencedeployments/scale]
    verbs: [{{ $verbs }}]
{{- end }}
{{- end }}

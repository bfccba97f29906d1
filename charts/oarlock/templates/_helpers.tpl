{{- define "oarlock.selector" -}}
app.kubernetes.io/name: oarlock-operator
{{- end }}

{{- define "oarlock.labels" -}}
{{ include "oarlock.selector" . }}
app.kubernetes.io/version: {{ .Chart.AppVersion | quote }}
{{- end }}

{{/* Takes (list root name extra-labels). */}}
{{- define "oarlock.metadata" -}}
{{- $root := index . 0 -}}
metadata:
  name: {{ index . 1 }}
  namespace: {{ $root.Release.Namespace | quote }}
  labels: {{- merge (include "oarlock.labels" $root | fromYaml) (index . 2) | toYaml | nindent 4 }}
{{- end }}

{{/* Takes (list root image). A values file gives a tag of digits as a float. */}}
{{- define "oarlock.image" -}}
{{- $image := index . 1 -}}
{{- $tag := ternary (int64 $image.tag) $image.tag (kindIs "float64" $image.tag) -}}
{{- if $image.digest -}}
{{ $image.repository }}@{{ $image.digest }}
{{- else -}}
{{ $image.repository }}:{{ $tag | default (index . 0).Chart.AppVersion }}
{{- end -}}
{{- end }}

{{/* A role and its binding to the operator. Takes (list root purpose namespace rules); without a
namespace it is a ClusterRole. The name holds the release's namespace, so two releases can coexist. */}}
{{- define "oarlock.grant" -}}
{{- $root := index . 0 -}}
{{- $name := printf "oarlock-operator:%s:%s" $root.Release.Namespace (index . 1) -}}
{{- $namespace := index . 2 -}}
{{- $kind := ternary "ClusterRole" "Role" (empty $namespace) -}}
{{- range $suffix := list "" "Binding" }}
---
apiVersion: rbac.authorization.k8s.io/v1
kind: {{ $kind }}{{ $suffix }}
metadata:
  name: {{ $name }}
  {{- with $namespace }}
  namespace: {{ quote . }}
  {{- end }}
  labels: {{- include "oarlock.labels" $root | nindent 4 }}
{{- if $suffix }}
roleRef: {apiGroup: rbac.authorization.k8s.io, kind: {{ $kind }}, name: {{ quote $name }}}
subjects:
  - {kind: ServiceAccount, name: oarlock-operator, namespace: {{ quote $root.Release.Namespace }}}
{{- else }}
rules: {{- include (index $ 3) $root | nindent 2 }}
{{- end }}
{{- end }}
{{- end }}

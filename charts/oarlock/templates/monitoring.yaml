{{- $monitor := .Values.monitoring.podMonitor }}
{{- if $monitor.enabled }}
---
apiVersion: monitoring.coreos.com/v1
kind: PodMonitor
{{ include "oarlock.metadata" (list . "oarlock-operator" $monitor.labels) }}
spec:
  selector:
    matchLabels: {{- include "oarlock.selector" . | nindent 6 }}
  podMetricsEndpoints:
    - port: metrics
      interval: {{ $monitor.interval }}
      # The label `namespace` is that of the InferenceDeployment, not the operator's.
      honorLabels: true
---
apiVersion: monitoring.coreos.com/v1
kind: PodMonitor
{{ include "oarlock.metadata" (list . "oarlock-engine" $monitor.labels) }}
spec:
  namespaceSelector: {{ ternary (dict "any" true) (dict "matchNames" .Values.namespaces) (empty .Values.namespaces) | toJson }}
  selector:
    matchLabels:
      app.kubernetes.io/name: oarlock-engine
      oarlock.dev/member: "0"
  podMetricsEndpoints:
    - port: http
      interval: {{ $monitor.interval }}
      {{- with $monitor.engineTlsConfig }}
      tlsConfig: {{ toJson . }}
      {{- end }}
      relabelings:
        - {action: replace, sourceLabels: [__meta_kubernetes_pod_label_oarlock_dev_deployment], targetLabel: deployment}
        - {action: replace, sourceLabels: [__meta_kubernetes_pod_label_oarlock_dev_group], targetLabel: group}
        - {action: replace, sourceLabels: [__meta_kubernetes_pod_annotation_oarlock_dev_scheme], regex: (https), targetLabel: __scheme__}
{{- end }}

{{- with .Values.monitoring.rules }}
{{- if .enabled }}
{{- $spec := $.Files.Get "files/rules.yaml" | fromYaml }}
{{- with $url := .runbookUrl }}
{{- range (first $spec.groups).rules }}
{{- $_ := set .annotations "runbook_url" (printf "%s#%s" $url .annotations.runbook) }}
{{- end }}
{{- end }}
---
apiVersion: monitoring.coreos.com/v1
kind: PrometheusRule
{{ include "oarlock.metadata" (list $ "oarlock" .labels) }}
spec: {{- toYaml $spec | nindent 2 }}
{{- end }}
{{- end }}

{{- with .Values.monitoring.dashboard }}
{{- if .enabled }}
---
apiVersion: v1
kind: ConfigMap
{{ include "oarlock.metadata" (list $ "oarlock-dashboard" .labels) }}
data:
  oarlock.json: {{ $.Files.Get "files/dashboard.json" | toJson }}
{{- end }}
{{- end }}

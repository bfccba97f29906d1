# Namespaces whose InferenceDeployments the operator runs, with rights in those alone. Empty: all.
namespaces: []

# Names of pull Secrets. The operator's pods need them in the release's namespace, and engine pods
# in the namespace of each InferenceDeployment.
imagePullSecrets: []

operator:
  image:
    repository: oarlock-operator
    tag: ""  # Empty: the chart's appVersion.
    digest: ""  # sha256:...; used instead of the tag.
    pullPolicy: IfNotPresent
  replicas: 2  # One holds the Lease and acts; the others stand by.
  logLevel: info
  logFormat: json
  resources:
    requests: {cpu: 100m, memory: 192Mi}
    limits: {memory: 768Mi}
  priorityClassName: ""
  nodeSelector: {}
  tolerations: []
  affinity: {}
  podLabels: {}
  podAnnotations: {}

engine:
  # For deployments that name no image. A change applies from each one's next change of spec.
  image:
    repository: oarlock-engine
    tag: ""
    digest: ""
    pullPolicy: IfNotPresent
  # A ConfigMap in the namespace of each InferenceDeployment. Its key ca.crt holds the certificates
  # that engines trust, for a hub mirror or a proxy.
  caBundleConfigMap: ""

crd:
  install: true  # False for a second release in one cluster.

rbac:
  # Let the built-in roles view, edit and admin cover InferenceDeployments.
  aggregate: true

monitoring:
  podMonitor:
    enabled: false
    labels: {}
    interval: 30s
    engineTlsConfig: {}  # The PodMonitor's tlsConfig, for engines that serve HTTPS.
  rules:
    enabled: false
    labels: {}
    runbookUrl: ""  # Where docs/runbook.md is published, for each alert's runbook_url.
  dashboard:
    enabled: false
    labels: {grafana_dashboard: "1"}

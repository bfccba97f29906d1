{{/* A template, because Helm never upgrades a crds/ folder. It outlives the release, because
removing it would remove every InferenceDeployment. */}}
{{- if .Values.crd.install }}
{{- $keep := dict "helm.sh/resource-policy" "keep" "argocd.argoproj.io/sync-options" "Prune=false,Delete=false" }}
{{- .Files.Get "files/inferencedeployments.yaml" | fromYaml | merge (dict "metadata" (dict "annotations" $keep)) | toYaml }}
{{- end }}

# The operator, and your models. Point the URL at your copy of this repository.
apiVersion: source.toolkit.fluxcd.io/v1
kind: GitRepository
metadata:
  name: oarlock
  namespace: flux-system
spec:
  url: https://git.example.com/platform/oarlock.git
  ref: {branch: main}
  interval: 10m
---
apiVersion: helm.toolkit.fluxcd.io/v2
kind: HelmRelease
metadata:
  name: oarlock
  namespace: flux-system
spec:
  interval: 10m
  releaseName: oarlock
  targetNamespace: oarlock-system
  install: {createNamespace: true}
  driftDetection: {mode: enabled}
  chart:
    spec:
      chart: charts/oarlock
      sourceRef: {kind: GitRepository, name: oarlock}
  values:
    operator: {image: {repository: registry.example.com/oarlock-operator}}
    engine: {image: {repository: registry.example.com/oarlock-engine}}
---
apiVersion: kustomize.toolkit.fluxcd.io/v1
kind: Kustomization
metadata:
  name: models
  namespace: flux-system
spec:
  sourceRef: {kind: GitRepository, name: flux-system}
  path: ./models  # A folder of InferenceDeployments in your own repository.
  targetNamespace: default
  interval: 10m
  retryInterval: 30s  # Until the release has installed the CRD.
  prune: true
  wait: true  # The conditions follow kstatus, so Flux needs no custom health check.
  timeout: 30m

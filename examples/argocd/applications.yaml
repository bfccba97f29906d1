# The operator, and the quick start. Point repoURL at your copy of this repository.
apiVersion: argoproj.io/v1alpha1
kind: Application
metadata:
  name: oarlock
  namespace: argocd
spec:
  project: default
  source:
    repoURL: https://git.example.com/platform/oarlock.git
    targetRevision: main
    path: charts/oarlock
    helm:
      valuesObject:
        operator: {image: {repository: registry.example.com/oarlock-operator}}
        engine: {image: {repository: registry.example.com/oarlock-engine}}
  destination: {server: https://kubernetes.default.svc, namespace: oarlock-system}
  syncPolicy:
    automated: {prune: true, selfHeal: true}
    syncOptions: [CreateNamespace=true, ServerSideApply=true]
---
apiVersion: argoproj.io/v1alpha1
kind: Application
metadata:
  name: chat
  namespace: argocd
spec:
  project: default
  source:
    repoURL: https://git.example.com/platform/oarlock.git
    targetRevision: main
    path: examples
  destination: {server: https://kubernetes.default.svc, namespace: chat}
  syncPolicy:
    automated: {prune: true, selfHeal: true}
    syncOptions: [CreateNamespace=true]
    retry: {limit: 10}  # Until the other application has installed the CRD.

# The chart's defaults without Helm: kubectl apply -k .
# An overlay's `images` can replace both oarlock-operator and oarlock-engine.
apiVersion: kustomize.config.k8s.io/v1beta1
kind: Kustomization
resources:
  - crds/inferencedeployments.yaml
  - install/namespace.yaml
  - install/operator.yaml
configurations:
  - install/images.yaml

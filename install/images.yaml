# Shows kustomize the engine's image, which the operator takes from a variable.
images:
  - kind: Deployment
    path: spec/template/spec/containers/env/value

"""Pure builders of the Kubernetes objects that a deployment owns."""

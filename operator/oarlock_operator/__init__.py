"""The Kubernetes operator that runs InferenceDeployments."""

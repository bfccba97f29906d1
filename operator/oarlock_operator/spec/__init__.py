"""The InferenceDeployment resource: the one source of the CRD and of its reference page."""

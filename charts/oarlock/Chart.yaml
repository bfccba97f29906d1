apiVersion: v2
name: oarlock
description: The operator that runs InferenceDeployments, tensor-parallel LLM groups that heal in seconds
type: application
version: 0.1.0
appVersion: 0.1.0
kubeVersion: ">=1.30.0-0"

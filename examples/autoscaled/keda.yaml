# From one to eight groups, by the number of requests in flight. It needs KEDA, and a Prometheus that
# follows the chart's PodMonitor (monitoring.podMonitor.enabled).
apiVersion: oarlock.dev/v1alpha1
kind: InferenceDeployment
metadata:
  name: elastic
spec:  # No replicas: the autoscaler owns that field.
  model:
    name: HuggingFaceTB/SmolLM2-360M-Instruct
  engine:
    maxModelLen: 2048
    resources:
      requests: {cpu: "2", memory: 2Gi}
      limits: {memory: 4Gi}
---
apiVersion: keda.sh/v1alpha1
kind: ScaledObject
metadata:
  name: elastic
spec:
  scaleTargetRef:
    apiVersion: oarlock.dev/v1alpha1
    kind: InferenceDeployment
    name: elastic
  minReplicaCount: 1  # With no group, nothing would count the first request.
  maxReplicaCount: 8
  triggers:
    - type: prometheus
      metadata:
        serverAddress: http://prometheus-operated.monitoring.svc:9090
        query: |
          sum(vllm:num_requests_running{namespace="default", deployment="elastic"}
            + vllm:num_requests_waiting{namespace="default", deployment="elastic"})
        threshold: "16"  # Requests for each group.

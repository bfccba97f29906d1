# A small model on CPUs, split over two pods. Clients use the Service chat, port 8000.
apiVersion: oarlock.dev/v1alpha1
kind: InferenceDeployment
metadata:
  name: chat
spec:
  model:
    name: HuggingFaceTB/SmolLM2-135M-Instruct
  group:
    size: 2
  engine:
    maxModelLen: 2048
    resources:
      requests: {cpu: 500m, memory: 1Gi}
      limits: {memory: 3Gi}

# Llama 3.1 405B on two nodes of eight 141 GB GPUs, with NCCL over RDMA.
#
# It needs the CUDA engine image, a claim `models` that both nodes can read, and a device plugin that
# offers the RDMA adapters. The container runtime must allow unlimited locked memory
# (LimitMEMLOCK=infinity in its unit), which spares the pods the capability IPC_LOCK.
# `oarlock status` shows the transport that NCCL chose: sockets mean that RDMA is not in use.
apiVersion: oarlock.dev/v1alpha1
kind: InferenceDeployment
metadata:
  name: llama
spec:
  model:
    name: meta-llama/Llama-3.1-405B-Instruct
    claimName: models
    path: Llama-3.1-405B-Instruct
  group:
    size: 2  # With eight GPUs in each pod, 16 ranks.
    topologyKey: topology.kubernetes.io/zone
  engine:
    image: registry.example.com/oarlock-engine-cuda:0.1.0
    maxModelLen: 32768
    resources:
      requests: {cpu: "32", memory: 512Gi}
      limits:
        memory: 1Ti
        nvidia.com/gpu: 8
        rdma/rdma_shared_device_a: 1  # The name that your device plugin gives the adapters.
    env:
      - {name: NCCL_IB_HCA, value: mlx5}
  recovery:
    recoverySeconds: 900  # A new worker pod reads 400 GB of weights.
  rollout:  # No 16 GPUs are spare, so an update takes the group down first.
    maxSurge: 0
    maxUnavailable: 1
  podTemplate:
    spec:
      tolerations:
        - {key: nvidia.com/gpu, operator: Exists, effect: NoSchedule}

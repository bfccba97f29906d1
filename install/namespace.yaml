apiVersion: v1
kind: Namespace
metadata:
  name: oarlock-system
  labels:
    pod-security.kubernetes.io/enforce: restricted

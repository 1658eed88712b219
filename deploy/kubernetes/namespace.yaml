apiVersion: v1
kind: Namespace
metadata:
  name: wsfs
  labels:
    pod-security.kubernetes.io/enforce: privileged

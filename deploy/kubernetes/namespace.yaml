apiVersion: v1
kind: Namespace
metadata:
  name: wsfs
  labels:
    pod-security.kubernetes.io/enforce: privileged
---
# Outside kube-system, GKE creates a pod of these classes only if a quota covers it. Each node has two such pods.
apiVersion: v1
kind: ResourceQuota
metadata:
  name: critical-pods
  namespace: wsfs
spec:
  hard:
    pods: "1000000"
  scopeSelector:
    matchExpressions:
      - scopeName: PriorityClass
        operator: In
        values: [system-node-critical, system-cluster-critical]

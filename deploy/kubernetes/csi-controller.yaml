apiVersion: apps/v1
kind: Deployment
metadata:
  name: csi-controller
  namespace: wsfs
spec:
  replicas: 1
  selector:
    matchLabels:
      app.kubernetes.io/name: wsfs-csi-controller
  template:
    metadata:
      labels:
        app.kubernetes.io/name: wsfs-csi-controller
    spec:
      serviceAccountName: csi-controller
      priorityClassName: system-cluster-critical
      nodeSelector:
        kubernetes.io/os: linux
      securityContext:
        runAsNonRoot: true
        runAsUser: 65532
        runAsGroup: 65532
        seccompProfile:
          type: RuntimeDefault
      containers:
        - name: driver
          image: wsfs
          command: [wsfs-csi]
          args: [--socket=/csi/csi.sock]
          envFrom:
            - secretRef:
                name: wsfs-store
          env:
            - name: WSFS_STATE_DIR
              value: /var/lib/wsfs
            - name: WSFS_CACHE_SIZE
              value: 64M
            - name: WSFS_LOG_FORMAT
              value: json
          securityContext: &confined
            allowPrivilegeEscalation: false
            readOnlyRootFilesystem: true
            capabilities:
              drop: [ALL]
          resources:
            requests:
              cpu: 10m
              memory: 64Mi
          volumeMounts:
            - name: socket
              mountPath: /csi
            - name: state
              mountPath: /var/lib/wsfs
        - name: provisioner
          image: csi-provisioner
          args: [--csi-address=/csi/csi.sock, --leader-election, --timeout=2m]
          securityContext: *confined
          volumeMounts: &socket
            - name: socket
              mountPath: /csi
        - name: snapshotter
          image: csi-snapshotter
          args: [--csi-address=/csi/csi.sock, --leader-election, --timeout=2m]
          securityContext: *confined
          volumeMounts: *socket
        - name: resizer
          image: csi-resizer
          args: [--csi-address=/csi/csi.sock, --leader-election, --timeout=2m]
          securityContext: *confined
          volumeMounts: *socket
      volumes:
        - name: socket
          emptyDir: {}
        # The controller writes no user data, so it has no journal to keep.
        - name: state
          emptyDir: {}
---
apiVersion: v1
kind: ServiceAccount
metadata:
  name: csi-controller
  namespace: wsfs
---
# What the three sidecars need. The driver itself never calls Kubernetes.
apiVersion: rbac.authorization.k8s.io/v1
kind: ClusterRole
metadata:
  name: wsfs-csi-controller
rules:
  - apiGroups: [""]
    resources: [persistentvolumes]
    verbs: [get, list, watch, create, update, patch, delete]
  - apiGroups: [""]
    resources: [persistentvolumeclaims]
    verbs: [get, list, watch, update, patch]
  - apiGroups: [""]
    resources: [persistentvolumeclaims/status]
    verbs: [patch]
  - apiGroups: [""]
    resources: [events]
    verbs: [list, watch, create, update, patch]
  - apiGroups: [""]
    resources: [nodes, pods]
    verbs: [get, list, watch]
  - apiGroups: [storage.k8s.io]
    resources: [storageclasses, csinodes, volumeattributesclasses]
    verbs: [get, list, watch]
  - apiGroups: [snapshot.storage.k8s.io]
    resources: [volumesnapshots, volumesnapshotclasses]
    verbs: [get, list, watch]
  - apiGroups: [snapshot.storage.k8s.io]
    resources: [volumesnapshotcontents]
    verbs: [get, list, watch, update, patch]
  - apiGroups: [snapshot.storage.k8s.io]
    resources: [volumesnapshotcontents/status]
    verbs: [update, patch]
---
apiVersion: rbac.authorization.k8s.io/v1
kind: ClusterRoleBinding
metadata:
  name: wsfs-csi-controller
roleRef:
  apiGroup: rbac.authorization.k8s.io
  kind: ClusterRole
  name: wsfs-csi-controller
subjects:
  - kind: ServiceAccount
    name: csi-controller
    namespace: wsfs
---
apiVersion: rbac.authorization.k8s.io/v1
kind: Role
metadata:
  name: csi-leader-election
  namespace: wsfs
rules:
  - apiGroups: [coordination.k8s.io]
    resources: [leases]
    verbs: [get, list, watch, create, update, delete]
---
apiVersion: rbac.authorization.k8s.io/v1
kind: RoleBinding
metadata:
  name: csi-leader-election
  namespace: wsfs
roleRef:
  apiGroup: rbac.authorization.k8s.io
  kind: Role
  name: csi-leader-election
subjects:
  - kind: ServiceAccount
    name: csi-controller
    namespace: wsfs

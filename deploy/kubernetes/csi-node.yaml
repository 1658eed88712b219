apiVersion: apps/v1
kind: DaemonSet
metadata:
  name: csi-node
  namespace: wsfs
spec:
  selector:
    matchLabels:
      app.kubernetes.io/name: wsfs-csi-node
  # A node's mounts end with the driver's container. So a pod is replaced only when you delete it, and it has no
  # liveness probe and no memory limit.
  updateStrategy:
    type: OnDelete
  template:
    metadata:
      labels:
        app.kubernetes.io/name: wsfs-csi-node
    spec:
      priorityClassName: system-node-critical
      nodeSelector:
        kubernetes.io/os: linux
      tolerations:
        - operator: Exists
      automountServiceAccountToken: false
      # Leases then carry the node's host name, so the next pod can take them over without waiting.
      hostNetwork: true
      dnsPolicy: ClusterFirstWithHostNet
      # A mount must see its callers' processes, to flush their mapped pages and to release those that are killed.
      hostPID: true
      # One minute for the calls in progress, and one for the last sync.
      terminationGracePeriodSeconds: 150
      containers:
        - name: driver
          image: wsfs
          command: [wsfs-init, wsfs-csi]
          args: [--socket=/csi/csi.sock, --node-id=$(NODE_NAME)]
          envFrom:
            - secretRef:
                name: wsfs-store
          env:
            - name: NODE_NAME
              valueFrom:
                fieldRef:
                  fieldPath: spec.nodeName
            - name: WSFS_STATE_DIR
              value: /var/lib/wsfs-csi
            - name: WSFS_LOG_FORMAT
              value: json
          securityContext:
            privileged: true # to mount, and for the mounts to reach the host
          resources:
            requests:
              cpu: 100m
              memory: 512Mi
          volumeMounts:
            - name: socket
              mountPath: /csi
            - name: kubelet
              mountPath: /var/lib/kubelet
              mountPropagation: Bidirectional
            - name: state
              mountPath: /var/lib/wsfs-csi
            - name: fuse
              mountPath: /dev/fuse
        - name: registrar
          image: csi-node-driver-registrar
          args:
            - --csi-address=/csi/csi.sock
            - --kubelet-registration-path=/var/lib/kubelet/plugins/csi.wsfs/csi.sock
          volumeMounts:
            - name: socket
              mountPath: /csi
            - name: registration
              mountPath: /registration
      volumes:
        - name: socket
          hostPath:
            path: /var/lib/kubelet/plugins/csi.wsfs
            type: DirectoryOrCreate
        - name: registration
          hostPath:
            path: /var/lib/kubelet/plugins_registry
            type: Directory
        - name: kubelet
          hostPath:
            path: /var/lib/kubelet
            type: Directory
        # Journals must outlive the pod.
        - name: state
          hostPath:
            path: /var/lib/wsfs-csi
            type: DirectoryOrCreate
        - name: fuse
          hostPath:
            path: /dev/fuse
            type: CharDevice

apiVersion: apps/v1
kind: DaemonSet
metadata:
  name: snapd
  namespace: wsfs
spec:
  selector:
    matchLabels:
      app.kubernetes.io/name: snapd
  # One node at a time, and never two daemons on one state directory.
  updateStrategy:
    type: RollingUpdate
    rollingUpdate:
      maxUnavailable: 1
      maxSurge: 0
  template:
    metadata:
      labels:
        app.kubernetes.io/name: snapd
    spec:
      # The kubelet evicts no pod of this class. An eviction leaves no time to pause the sandboxes.
      priorityClassName: system-node-critical
      nodeSelector:
        kubernetes.io/os: linux
        kubernetes.io/arch: amd64
      automountServiceAccountToken: false
      # A Service named snapd would otherwise set variables that start with SNAPD_.
      enableServiceLinks: false
      # The time in which the daemon must have paused its sandboxes. Raise it for large VMs or a slow store.
      terminationGracePeriodSeconds: 660
      containers:
        - name: snapd
          image: wsfs
          command: [wsfs-init, snapd, serve]
          args:
            - --listen=:5555
            - --metrics-listen=:9555
            - --advertise=http://$(POD_IP):5555 # with IPv6, http://[$(POD_IP)]:5555
            - --host-name=$(NODE_NAME)
            - --cpu-model=x86-64-v2 # so that a sandbox can resume on a node with another CPU, with either driver
          envFrom:
            - secretRef:
                name: wsfs-store
          env:
            - name: SNAPD_API_KEY
              valueFrom:
                secretKeyRef:
                  name: snapd-api
                  key: key
            - name: SNAPD_SECRET_KEYS
              valueFrom:
                secretKeyRef:
                  name: snapd-api
                  key: secret-keys
                  optional: true
            - name: POD_IP
              valueFrom:
                fieldRef:
                  fieldPath: status.podIP
            - name: NODE_NAME
              valueFrom:
                fieldRef:
                  fieldPath: spec.nodeName
            - name: WSFS_STATE_DIR
              value: /var/lib/wsfs-snapd
            - name: WSFS_LOG_FORMAT
              value: json
          ports:
            - name: api
              containerPort: 5555
            - name: metrics
              containerPort: 9555
          startupProbe:
            httpGet:
              path: /healthz
              port: metrics
            periodSeconds: 2
            failureThreshold: 90
          readinessProbe:
            httpGet:
              path: /readyz
              port: metrics
            periodSeconds: 5
            timeoutSeconds: 5
          # Slow to fail, because wsfs-init restarts a crashed daemon without losing the VMs.
          livenessProbe:
            httpGet:
              path: /healthz
              port: metrics
            periodSeconds: 20
            timeoutSeconds: 10
            failureThreshold: 15
          lifecycle:
            preStop:
              exec:
                command: [snapd, drain]
          securityContext:
            privileged: true # the only way for a container to open a host's device
          # The VMs run in this container, so request what they will use. Set no memory limit: one OOM kill takes
          # them all, unless the kubelet has singleProcessOOMKill.
          resources:
            requests:
              cpu: "1"
              memory: 2Gi
          volumeMounts:
            - name: state
              mountPath: /var/lib/wsfs-snapd
            - name: kvm
              mountPath: /dev/kvm
            - name: fuse
              mountPath: /dev/fuse
      volumes:
        # Journals must outlive the pod.
        - name: state
          hostPath:
            path: /var/lib/wsfs-snapd
            type: DirectoryOrCreate
        - name: kvm
          hostPath:
            path: /dev/kvm
            type: CharDevice
        - name: fuse
          hostPath:
            path: /dev/fuse
            type: CharDevice
---
apiVersion: v1
kind: Service
metadata:
  name: snapd
  namespace: wsfs
spec:
  selector:
    app.kubernetes.io/name: snapd
  ports:
    - name: api
      port: 5555
      targetPort: api
---
# For the console, whose sessions and links work only at the daemon that made them. Programs use the
# Service above, which spreads their sandboxes over the nodes. An Ingress needs affinity of its own.
apiVersion: v1
kind: Service
metadata:
  name: snapd-console
  namespace: wsfs
spec:
  selector:
    app.kubernetes.io/name: snapd
  sessionAffinity: ClientIP
  ports:
    - name: api
      port: 5555
      targetPort: api

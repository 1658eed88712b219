# A new volume, and a pod that writes to it as a user other than root.
apiVersion: v1
kind: PersistentVolumeClaim
metadata:
  name: work
spec:
  storageClassName: wsfs
  accessModes: [ReadWriteOnce]
  resources:
    requests:
      storage: 10Gi
---
apiVersion: v1
kind: Pod
metadata:
  name: writer
spec:
  securityContext:
    runAsUser: 1000
    fsGroup: 1000
    fsGroupChangePolicy: OnRootMismatch
  containers:
    - name: writer
      image: busybox
      # The file is in the bucket, and so in any later snapshot, once sync has returned.
      command: [sh, -c, "date >> /workspace/log && sync /workspace/log && sleep 3600"]
      # If the node plugin's container ends, only a new container gets the repaired mount.
      livenessProbe:
        exec:
          command: [stat, -f, /workspace]
        timeoutSeconds: 10
      volumeMounts:
        - name: work
          mountPath: /workspace
  volumes:
    - name: work
      persistentVolumeClaim:
        claimName: work

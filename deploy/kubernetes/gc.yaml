# Frees the space of deleted data in the bucket. Each run removes the garbage that the previous run found.
apiVersion: batch/v1
kind: CronJob
metadata:
  name: gc
  namespace: wsfs
spec:
  schedule: "17 */6 * * *"
  concurrencyPolicy: Forbid
  jobTemplate:
    spec:
      backoffLimit: 1
      template:
        spec:
          restartPolicy: Never
          automountServiceAccountToken: false
          nodeSelector:
            kubernetes.io/os: linux
          securityContext:
            runAsNonRoot: true
            runAsUser: 65532
            runAsGroup: 65532
          containers:
            - name: gc
              image: wsfs
              command: [wsfs, gc]
              envFrom:
                - secretRef:
                    name: wsfs-store
              env:
                - name: WSFS_STATE_DIR
                  value: /var/lib/wsfs
                - name: WSFS_CACHE_SIZE
                  value: 1G
              securityContext:
                allowPrivilegeEscalation: false
                capabilities:
                  drop: [ALL]
              volumeMounts:
                - name: state
                  mountPath: /var/lib/wsfs
          volumes:
            - name: state
              emptyDir: {}

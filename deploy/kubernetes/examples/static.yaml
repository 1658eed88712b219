# A workspace that exists already, named "demo", as a volume.
apiVersion: v1
kind: PersistentVolume
metadata:
  name: demo
spec:
  storageClassName: ""
  accessModes: [ReadWriteOnce]
  capacity:
    storage: 10Gi # only for matching claims; the limit is the quota below
  csi:
    driver: csi.wsfs
    volumeHandle: demo
    volumeAttributes:
      quota: 10G
      owner: "1000:1000"
---
apiVersion: v1
kind: PersistentVolumeClaim
metadata:
  name: demo
spec:
  storageClassName: ""
  volumeName: demo
  accessModes: [ReadWriteOnce]
  resources:
    requests:
      storage: 10Gi

# A snapshot of the claim in volume.yaml, a volume restored from it, and a clone.
apiVersion: snapshot.storage.k8s.io/v1
kind: VolumeSnapshot
metadata:
  name: first
spec:
  volumeSnapshotClassName: wsfs
  source:
    persistentVolumeClaimName: work
---
apiVersion: v1
kind: PersistentVolumeClaim
metadata:
  name: restored
spec:
  storageClassName: wsfs
  accessModes: [ReadWriteOnce]
  resources:
    requests:
      storage: 10Gi
  dataSource:
    apiGroup: snapshot.storage.k8s.io
    kind: VolumeSnapshot
    name: first
---
apiVersion: v1
kind: PersistentVolumeClaim
metadata:
  name: clone
spec:
  storageClassName: wsfs
  accessModes: [ReadWriteOnce]
  resources:
    requests:
      storage: 10Gi
  dataSource:
    kind: PersistentVolumeClaim
    name: work

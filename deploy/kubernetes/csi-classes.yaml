apiVersion: storage.k8s.io/v1
kind: CSIDriver
metadata:
  name: csi.wsfs
spec:
  attachRequired: false # a workspace's lease keeps a second node out
  fsGroupPolicy: File
  volumeLifecycleModes: [Persistent]
---
apiVersion: storage.k8s.io/v1
kind: StorageClass
metadata:
  name: wsfs
provisioner: csi.wsfs
parameters:
  fsync: store
reclaimPolicy: Delete
allowVolumeExpansion: true
---
apiVersion: snapshot.storage.k8s.io/v1
kind: VolumeSnapshotClass
metadata:
  name: wsfs
driver: csi.wsfs
deletionPolicy: Delete

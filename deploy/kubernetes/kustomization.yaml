apiVersion: kustomize.config.k8s.io/v1beta1
kind: Kustomization

# snapd and the CSI driver do not need each other.
resources:
  - namespace.yaml
  - snapd.yaml
  - csi-classes.yaml
  - csi-controller.yaml
  - csi-node.yaml

# Give each a newName that says where your cluster pulls it from. The first is
# built from ../Containerfile, and the rest are Kubernetes' sig-storage images.
# Give the first a fixed tag too: with latest, a container that restarts waits for
# the registry, and may come back as another release.
images:
  - name: wsfs
    newTag: latest
  - name: csi-provisioner
    newTag: v5.3.0
  - name: csi-snapshotter
    newTag: v8.4.0
  - name: csi-resizer
    newTag: v1.14.0
  - name: csi-node-driver-registrar
    newTag: v2.15.0

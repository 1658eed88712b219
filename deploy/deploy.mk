# What the tests of deploy/ need. The Makefile includes this.
.PHONY: kubernetes-tools csi-sanity

test-tools: kubernetes-tools

# Kubernetes' API server checks the manifests. Without it, that test skips, or in CI fails.
kubernetes-tools:
	@[ -x .tools/bin/kube-apiserver ] || ! client=$$(command -v micromamba || command -v conda) || { \
		rm -rf .tools/conda/kubernetes && mkdir -p .tools/bin && \
		"$$client" create -q -y -p "$(CURDIR)/.tools/conda/kubernetes" --override-channels -c conda-forge \
			kubernetes-server=1.34 kubernetes-client=1.34 etcd >&2 && \
		ln -sf $(addprefix ../conda/kubernetes/bin/,etcd kubectl kube-apiserver) .tools/bin/; }

csi-sanity:
	@scripts/install.sh go test
	go -C deploy/testdata/upstream tool csi-sanity --version
	go test -tags sanity -count=1 -v -run TestSanity ./test/e2e/csi

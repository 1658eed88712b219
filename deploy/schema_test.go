package deploy

import (
	"context"
	"crypto/ecdsa"
	"crypto/elliptic"
	"crypto/rand"
	"crypto/x509"
	"encoding/json"
	"encoding/pem"
	"fmt"
	"os"
	"os/exec"
	"path/filepath"
	"strings"
	"syscall"
	"testing"

	"wsfs/internal/testenv"
	"wsfs/internal/testenv/hosts"
)

// apiServer is Kubernetes' own, on loopback. It has no nodes and no controllers,
// so it checks and stores objects, and runs nothing.
type apiServer struct {
	t   *testing.T
	ctx context.Context
	dir string
}

func (s *apiServer) write(name, text string) string {
	path := filepath.Join(s.dir, name)
	must(0, os.WriteFile(path, []byte(text), 0o600))
	return path
}

// start returns a channel that is closed if the program ends.
func (s *apiServer) start(program string, args ...string) <-chan struct{} {
	cmd := exec.CommandContext(s.ctx, testenv.Tool(s.t, program), args...)
	log := must(os.Create(filepath.Join(s.dir, program+".log")))
	defer log.Close()
	cmd.Stderr, cmd.Env, cmd.SysProcAttr = log, []string{"GOGC=400"}, &syscall.SysProcAttr{Pdeathsig: syscall.SIGKILL}
	must(0, cmd.Start())
	ended := make(chan struct{})
	go func() {
		_ = cmd.Wait() // it is killed when the test ends
		close(ended)
	}()
	s.t.Cleanup(func() { <-ended })
	return ended
}

func startAPIServer(t *testing.T) *apiServer {
	ctx, cancel := context.WithTimeout(t.Context(), hosts.Deadline)
	t.Cleanup(cancel)
	s := &apiServer{t, ctx, t.TempDir()}
	etcd, port, token := "http://127.0.0.1:"+freePort(), freePort(), rand.Text()
	s.start("etcd", "--data-dir", filepath.Join(s.dir, "etcd"), "--unsafe-no-fsync", "--listen-client-urls", etcd, "--advertise-client-urls", etcd,
		"--listen-peer-urls", "http://127.0.0.1:0")
	key := s.write("key", string(pem.EncodeToMemory(&pem.Block{
		Type: "EC PRIVATE KEY", Bytes: must(x509.MarshalECPrivateKey(must(ecdsa.GenerateKey(elliptic.P256(), rand.Reader)))),
	})))
	ended := s.start("kube-apiserver", "--etcd-servers", etcd, "--cert-dir", s.dir, "--secure-port", port,
		"--bind-address=127.0.0.1", "--advertise-address=127.0.0.1", "--endpoint-reconciler-type=none", "--service-cluster-ip-range=10.0.0.0/24",
		"--service-account-issuer=test", "--service-account-key-file", key, "--service-account-signing-key-file", key,
		"--token-auth-file", s.write("tokens", token+",admin,1,system:masters\n"), "--authorization-mode=AlwaysAllow",
		"--allow-privileged", "--disable-admission-plugins=ServiceAccount", "--watch-cache=false", "--enable-priority-and-fairness=false")
	s.write("config", fmt.Sprintf(`{"apiVersion": "v1", "kind": "Config", "current-context": "test",
		"contexts": [{"name": "test", "context": {"cluster": "test", "user": "test"}}], "users": [{"name": "test", "user": {"token": %q}}],
		"clusters": [{"name": "test", "cluster": {"server": "https://127.0.0.1:%s", "certificate-authority": "apiserver.crt"}}]}`, token, port))
	testenv.Eventually(t, "the API server", func() bool {
		log := read(filepath.Join(s.dir, "kube-apiserver.log"))
		select {
		case <-ended:
			t.Fatalf("the API server has ended:\n%s", log)
		default:
		}
		if !strings.Contains(log, "Serving securely") {
			return false
		}
		_, err := s.try("get", "--raw=/readyz")
		return err == nil
	})
	return s
}

func (s *apiServer) try(args ...string) (string, error) {
	cmd := exec.CommandContext(s.ctx, testenv.Tool(s.t, "kubectl"), append([]string{"--kubeconfig", filepath.Join(s.dir, "config")}, args...)...)
	cmd.Env = []string{"HOME=" + s.dir}
	out, err := cmd.CombinedOutput()
	return string(out), err
}

func (s *apiServer) run(args ...string) string {
	s.t.Helper()
	out, err := s.try(args...)
	if err != nil {
		s.t.Fatalf("kubectl %q: %v\n%s", args, err, out)
	}
	return out
}

func (s *apiServer) defineSnapshots() {
	var module struct{ Dir string }
	must(0, json.Unmarshal(must(exec.CommandContext(s.ctx, "go", "-C", "testdata/upstream", "mod", "download", "-json",
		"github.com/kubernetes-csi/external-snapshotter/client/v8").Output()), &module))
	definitions := filepath.Join(module.Dir, "config", "crd", "snapshot.storage.k8s.io_")
	s.run("create", "-f", definitions+"volumesnapshotclasses.yaml", "-f", definitions+"volumesnapshots.yaml")
	testenv.Eventually(s.t, "the snapshot API", func() bool {
		out, _ := s.try("api-resources", "--api-group=snapshot.storage.k8s.io", "--output=name")
		return strings.Count(out, "volumesnapshot") == 2
	})
}

func TestKubernetesAcceptsTheManifests(t *testing.T) {
	if testing.Short() {
		t.Skip("-short starts no Kubernetes API server")
	}
	t.Parallel()
	s := startAPIServer(t)
	s.defineSnapshots()
	create := func(args ...string) []string {
		return append([]string{"create", "--validate=strict", "--warnings-as-errors"}, args...)
	}
	created := s.run(create("-k", "kubernetes")...) + s.run(create("-f", "kubernetes/examples")...)
	if got, want := strings.Count(created, " created\n"), len(objects()); got != want {
		t.Errorf("the files have %d objects, but these were created:\n%s", want, created)
	}

	faults := []struct{ file, right, wrong, complaint string }{
		{"snapd.yaml", "readinessProbe:", "readynessProbe:", `unknown field "spec.template.spec.containers[0].readynessProbe"`},
		{"snapd.yaml", "periodSeconds: 5", "periodSeconds: soon", "periodSeconds of type int32"},
		{"snapd.yaml", "- name: kvm\n          hostPath", "- name: other\n          hostPath", `Not found: "kvm"`},
		{"csi-node.yaml", "privileged: true", "privileged: false", "only to privileged containers"},
		{"csi-classes.yaml", "fsGroupPolicy: File", "fsGroupPolicy: Files", `Unsupported value: "Files"`},
		{"csi-classes.yaml", "deletionPolicy: Delete", "", "deletionPolicy: Required value"},
		{"examples/copies.yaml", "volumeSnapshotClassName:", "className:", `unknown field "spec.className"`},
	}
	broken := create("--dry-run=server")
	for i, f := range faults {
		broken = append(broken, "-f", s.write(fmt.Sprint(i, ".yaml"), strings.Replace(read("kubernetes/"+f.file), f.right, f.wrong, 1)))
	}
	out, _ := s.try(broken...)
	for _, f := range faults {
		if !strings.Contains(out, f.complaint) {
			t.Errorf("with %q in %s, there is no complaint of %s:\n%s", f.wrong, f.file, f.complaint, out)
		}
	}
}

func TestSystemdAcceptsTheUnit(t *testing.T) {
	verify := func(unit string) string {
		// The programs must exist.
		unit = strings.ReplaceAll(unit, "/usr/local/bin/snapd", testenv.Binary(t, "snapd"))
		path := filepath.Join(t.TempDir(), unitFile)
		must(0, os.WriteFile(path, []byte(unit), 0o644))
		out, err := exec.CommandContext(t.Context(), testenv.Tool(t, "systemd-analyze"), "verify", "--man=no", path).CombinedOutput()
		// It only warns of a setting that it ignores, and also speaks of the host's own units.
		if err != nil || strings.Contains(string(out), unitFile) {
			return fmt.Sprint(err, string(out))
		}
		return ""
	}
	if complaint := verify(read(unitFile)); complaint != "" {
		t.Error(complaint)
	}
	if verify(strings.Replace(read(unitFile), "KillMode=process", "KillMode=gently", 1)) == "" {
		t.Error("a wrong setting passes")
	}
}

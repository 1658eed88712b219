package testenv

import (
	"fmt"
	"os"
	"os/exec"
	"path/filepath"
	"sync"
	"testing"
)

var sharedSeaweedFS = sync.OnceValues(func() (*Server, error) {
	s, err := startServer(os.TempDir(), 8, seaweedCommand)
	if err == nil {
		onCleanup(s.Close)
	}
	return s, err
})

// StartSeaweedFS starts this process's SeaweedFS in the background. Without that program the
// test is skipped, or in CI failed. The server holds writes up for its first 15 seconds, so
// call this before t.Parallel, and other tests run meanwhile.
func StartSeaweedFS(t testing.TB) {
	t.Helper()
	skipIfShort(t, "SeaweedFS")
	Tool(t, "weed")
	go func() { _, _ = sharedSeaweedFS() }() // SeaweedFS waits for it, and reports its failure
}

// SeaweedFS returns a fresh bucket on this process's SeaweedFS.
func SeaweedFS(t testing.TB) *Env {
	t.Helper()
	StartSeaweedFS(t)
	server, err := sharedSeaweedFS()
	if err != nil {
		t.Fatal(err)
	}
	env, err := server.NewEnv(t.Context())
	if err != nil {
		t.Fatal(err)
	}
	return env
}

// seaweedCommand runs its four services in one process, each on two loopback ports.
func seaweedCommand(s *Server, ports []int) (*exec.Cmd, error) {
	binary, err := LookTool("weed")
	if err != nil {
		return nil, err
	}
	dir := s.dir.path
	cmd := exec.Command(binary, "-logtostderr", "server", "-dir="+dir, "-ip=127.0.0.1", "-ip.bind=127.0.0.1",
		"-master.telemetry=false", "-master.peers=none", "-master.electionTimeout=100ms", "-master.heartbeatInterval=20ms",
		"-master.volumeSizeLimitMB=256", "-volume.max=1000",
		"-filer", "-filer.localSocket="+filepath.Join(dir, "filer.sock"),
		"-s3", "-s3.localSocket="+filepath.Join(dir, "s3.sock"), "-s3.port.iceberg=0")
	for i, service := range []string{"s3", "filer", "volume", "master"} {
		cmd.Args = append(cmd.Args, fmt.Sprintf("-%s.port=%d", service, ports[2*i]), fmt.Sprintf("-%s.port.grpc=%d", service, ports[2*i+1]))
		s.strays = append(s.strays, fmt.Sprintf("/tmp/seaweedfs-%s-grpc-%d.sock", service, ports[2*i+1]))
	}
	cmd.Dir, cmd.Env = dir, []string{"AWS_ACCESS_KEY_ID=" + s.Keys.AccessKey, "AWS_SECRET_ACCESS_KEY=" + s.Keys.SecretKey}
	return cmd, nil
}

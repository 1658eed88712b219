package testenv

import (
	"context"
	"crypto/rand"
	"fmt"
	"net/http"
	"os"
	"os/exec"
	"path/filepath"
	"syscall"
	"testing"
	"time"

	"wsfs/internal/storage/objstore"
)

// Cluster is one bucket on a distributed MinIO, whose nodes are processes with one
// drive each. With four nodes, writes need three and reads need two.
//
// In a container, MinIO wants its peers at addresses outside 127.0.0.0/8. So the
// nodes have a network of their own, and each is published on a loopback port.
type Cluster struct {
	// Nodes holds the same store, as each node serves it.
	Nodes []*Env

	processes []*exec.Cmd
}

// NewCluster starts a cluster, which ends with the test.
func NewCluster(t testing.TB, nodes int) *Cluster {
	t.Helper()
	skipIfShort(t, "MinIO")
	check := func(err error) {
		t.Helper()
		if err != nil {
			t.Fatal(err)
		}
	}
	binary, network, c := Tool(t, "minio"), newNetwork(t), &Cluster{}
	dir, err := newScratch()
	check(err)
	log, err := os.Create(filepath.Join(dir.path, "log"))
	check(err)
	t.Cleanup(func() {
		for i := range c.processes {
			c.Kill(i)
		}
		if text, _ := os.ReadFile(log.Name()); t.Failed() {
			t.Logf("the cluster's log:\n%s", text)
		}
		_ = log.Close()
		check(dir.remove())
	})

	var addresses, drives []string
	for i := range nodes {
		address := fmt.Sprintf("%s:%d", privateAddress, 9000+i)
		addresses, drives = append(addresses, address), append(drives, fmt.Sprintf("http://%s%s/%d", address, dir.path, i))
	}
	keys := objstore.Keys{AccessKey: rand.Text()[:20], SecretKey: rand.Text()}
	for _, address := range addresses {
		cmd := exec.Command(binary, append([]string{"server", "--quiet", "--address", address}, drives...)...)
		cmd.Env = []string{
			"HOME=" + dir.path, "MINIO_ROOT_USER=" + keys.AccessKey, "MINIO_ROOT_PASSWORD=" + keys.SecretKey,
			"MINIO_UPDATE=off", "MINIO_BROWSER=off", "MINIO_CI_CD=on",
		}
		cmd.Stdout, cmd.Stderr, cmd.SysProcAttr = log, log, &syscall.SysProcAttr{Pdeathsig: syscall.SIGKILL}
		check(network.inside(cmd.Start))
		c.processes = append(c.processes, cmd)
	}

	ctx, cancel := context.WithTimeout(t.Context(), startTimeout)
	defer cancel()
	var shared *Env
	for _, address := range addresses {
		address = network.publish(t, address)
		node := &Server{Endpoint: "http://" + address, Keys: keys}
		check(awaitQuorum(ctx, node.Endpoint))
		if shared == nil {
			node.client, err = objstore.NewClient(objstore.Config{Endpoint: node.Endpoint, Region: region, Keys: keys})
			check(err)
			check(node.waitReady(address))
			shared, err = node.NewEnv(ctx)
			check(err)
		}
		env := *shared
		env.Config.Endpoint = node.Endpoint
		c.Nodes = append(c.Nodes, &env)
	}
	return c
}

// awaitQuorum returns once a node could lose one drive and still write.
func awaitQuorum(ctx context.Context, endpoint string) error {
	request, err := http.NewRequestWithContext(ctx, http.MethodHead, endpoint+"/minio/health/cluster?maintenance=true", nil)
	if err != nil {
		return err
	}
	request.Close = true
	for {
		if reply, err := http.DefaultClient.Do(request); err == nil {
			_ = reply.Body.Close()
			if reply.StatusCode == http.StatusOK {
				return nil
			}
		}
		select {
		case <-ctx.Done():
			return fmt.Errorf("%s is not ready: %w", endpoint, ctx.Err())
		case <-time.After(100 * time.Millisecond):
		}
	}
}

// Kill ends a node as a power cut would.
func (c *Cluster) Kill(node int) {
	if cmd := c.processes[node]; cmd.ProcessState == nil {
		_ = cmd.Process.Kill() // it may have ended
		_ = cmd.Wait()
	}
}

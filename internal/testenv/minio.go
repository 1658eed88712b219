package testenv

import (
	"context"
	"crypto/rand"
	"errors"
	"fmt"
	"net"
	"os"
	"os/exec"
	"path/filepath"
	"runtime"
	"sync/atomic"
	"syscall"
	"time"

	"github.com/minio/minio-go/v7"

	"wsfs/internal/storage/objstore"
)

const (
	region       = "us-east-1"
	startTimeout = 90 * time.Second
)

// ErrNoMinIO reports that there is no minio to start.
var ErrNoMinIO = errors.New("no minio on PATH or in .tools/bin (make test installs it, given micromamba or conda)")

var errExited = errors.New("the server exited")

// Server is a MinIO or a SeaweedFS on loopback with random keys. It dies with this process.
type Server struct {
	Endpoint string // http://127.0.0.1:PORT
	Keys     objstore.Keys

	client  *objstore.Client
	dir     *scratch
	strays  []string // files that it makes outside dir
	process *os.Process
	exited  chan struct{}
	buckets atomic.Int64
}

// StartMinIO returns a server that is ready for requests. Tests share one
// through MinIO instead.
func StartMinIO() (*Server, error) { return startMinIO(os.TempDir()) }

// startThriftyMinIO trades memory for CPU time. That suits tests, but would skew a benchmark.
func startThriftyMinIO(vars ...string) (*Server, error) {
	return startMinIO(Scale(memoryOrTempDir(), os.TempDir()), append(vars, "GOGC=400")...)
}

func startMinIO(parent string, vars ...string) (*Server, error) {
	binary, err := LookTool("minio")
	if err != nil {
		return nil, ErrNoMinIO
	}
	return startServer(parent, 1, func(s *Server, ports []int) (*exec.Cmd, error) {
		cmd := exec.Command(binary, "server", "--quiet", "--address", loopback(ports[0]), filepath.Join(s.dir.path, "data"))
		cmd.Env = append([]string{
			"MINIO_ROOT_USER=" + s.Keys.AccessKey,
			"MINIO_ROOT_PASSWORD=" + s.Keys.SecretKey,
			"MINIO_UPDATE=off",
			"MINIO_BROWSER=off",
			"MINIO_CI_CD=on", // no gigabytes of buffers reserved at the start
		}, vars...)
		return cmd, nil
	})
}

func loopback(port int) string { return fmt.Sprint("127.0.0.1:", port) }

// serverCommand prepares a server that serves S3 on the first of the ports.
type serverCommand func(s *Server, ports []int) (*exec.Cmd, error)

func startServer(parent string, ports int, command serverCommand) (*Server, error) {
	dir, err := newScratchIn(parent)
	if err != nil {
		return nil, err
	}
	s := &Server{Keys: objstore.Keys{AccessKey: rand.Text()[:20], SecretKey: rand.Text()}, dir: dir}
	// Someone else can take the port between our choosing it and the server's start.
	for range 3 {
		if err = s.start(ports, command); !errors.Is(err, errExited) {
			break
		}
	}
	if err != nil {
		log, _ := os.ReadFile(s.logPath())
		return nil, errors.Join(fmt.Errorf("start an S3 server: %w\n%s", err, log), s.Close())
	}
	return s, nil
}

func (s *Server) logPath() string { return filepath.Join(s.dir.path, "log") }

func unusedPorts(n int) (ports []int, err error) {
	for range n {
		listener, err := net.Listen("tcp", loopback(0))
		if err != nil {
			return nil, err
		}
		defer listener.Close()
		ports = append(ports, listener.Addr().(*net.TCPAddr).Port)
	}
	return ports, nil
}

func (s *Server) start(portCount int, command serverCommand) error {
	ports, err := unusedPorts(portCount)
	if err != nil {
		return err
	}
	address := loopback(ports[0])
	s.Endpoint = "http://" + address
	if s.client, err = objstore.NewClient(objstore.Config{Endpoint: s.Endpoint, Region: region, Keys: s.Keys}); err != nil {
		return err
	}
	log, err := os.Create(s.logPath())
	if err != nil {
		return err
	}
	defer log.Close()

	cmd, err := command(s, ports)
	if err != nil {
		return err
	}
	cmd.Env = append(cmd.Env, "HOME="+s.dir.path)
	cmd.Stdout, cmd.Stderr = log, log
	cmd.SysProcAttr = &syscall.SysProcAttr{Pdeathsig: syscall.SIGKILL}

	started, exited := make(chan error), make(chan struct{})
	go func() {
		// The kernel sends Pdeathsig when the thread that started the child exits.
		runtime.LockOSThread()
		defer close(exited)
		err := cmd.Start()
		started <- err
		if err == nil {
			_ = cmd.Wait() // it only ever ends by a kill or a logged failure
		}
	}()
	if err := <-started; err != nil {
		return err
	}
	s.process, s.exited = cmd.Process, exited
	return s.waitReady(address)
}

// waitReady ends with a signed request, which only our own server can accept.
func (s *Server) waitReady(address string) error {
	ctx, cancel := context.WithTimeout(context.Background(), startTimeout)
	defer cancel()
	for {
		conn, err := net.Dial("tcp", address)
		if err == nil {
			_ = conn.Close()
			if _, err = s.client.ListBuckets(ctx); err == nil {
				return nil
			}
		}
		select {
		case <-s.exited:
			return errExited
		case <-ctx.Done():
			return fmt.Errorf("not ready after %v: %w", startTimeout, err)
		case <-time.After(20 * time.Millisecond):
		}
	}
}

// NewEnv makes a fresh bucket. It lasts until the server is closed.
func (s *Server) NewEnv(ctx context.Context) (*Env, error) {
	bucket := fmt.Sprintf("test-%d", s.buckets.Add(1))
	if err := s.client.MakeBucket(ctx, bucket, minio.MakeBucketOptions{}); err != nil {
		return nil, fmt.Errorf("make bucket %s: %w", bucket, err)
	}
	return &Env{
		Config: objstore.Config{URL: "s3://" + bucket + "/store", Endpoint: s.Endpoint, Region: region, Keys: s.Keys},
		Bucket: bucket,
		Client: s.client.Client,
	}, nil
}

// Close kills the server and removes its data.
func (s *Server) Close() error {
	if s.process != nil {
		if err := s.process.Kill(); err != nil && !errors.Is(err, os.ErrProcessDone) {
			return err
		}
		<-s.exited
	}
	for _, path := range s.strays {
		_ = os.Remove(path) // it may not have got that far
	}
	return s.dir.remove()
}

package main

import (
	"bytes"
	"context"
	"errors"
	"fmt"
	"io"
	"log/slog"
	"math/rand/v2"
	"net/http"
	"os"
	"path/filepath"
	"runtime/pprof"
	"strings"
	"sync"
	"testing"
	"time"

	"github.com/spf13/pflag"

	"wsfs/client"
	"wsfs/internal/storage/objstore"
	"wsfs/internal/storage/volume"
	"wsfs/internal/testenv"
)

// patience bounds every wait. It is far above what a busy machine needs.
const patience = 2 * time.Minute

func TestMain(m *testing.M) {
	testenv.PreferMemory()
	testenv.Main(m)
}

func must[T any](value T, err error) T {
	if err != nil {
		panic(err)
	}
	return value
}

// member is one sandbox of the crowd, with what its file should hold.
type member struct {
	api        *client.Client
	web        *http.Client
	name, text string
}

func (m *member) sh(ctx context.Context, script, want string) error {
	result, err := m.api.Run(ctx, m.name, client.Command{Script: script})
	if err == nil && (result.ExitCode != 0 || string(result.Stdout) != want) {
		err = fmt.Errorf("%s gave %d, %q and %q, want %q", script, result.ExitCode, result.Stdout, result.Stderr, want)
	}
	return err
}

func only[T any](_ T, err error) error { return err }

// calls returns what a member does, in any order and two at a time.
func (m *member) calls(ctx context.Context) []func() error {
	files := m.api.Files(m.name, "")
	return []func() error{
		func() error { return m.sh(ctx, "cp note /bucket/note && cat /bucket/note", m.text) },
		func() error {
			var got bytes.Buffer
			err := only(files.Write(ctx, "/tmp/a/b", strings.NewReader(m.text), client.WriteFileOptions{}))
			if err = errors.Join(err, files.Read(ctx, "/tmp/a/b", &got, client.FileRange{})); err == nil && got.String() != m.text {
				err = fmt.Errorf("read %q back", &got)
			}
			return err
		},
		func() error {
			return only(m.api.Exec(ctx, m.name, client.Command{Script: "seq 100", Terminal: &client.TerminalSize{Rows: 24, Cols: 80}}, client.Streams{}))
		},
		func() error {
			return only(m.api.Persist(ctx, client.OfSandbox(m.name), io.Discard, client.PersistOptions{}))
		},
		func() error { return errors.Join(only(m.api.Stats(ctx, m.name)), only(m.api.Sandboxes(ctx))) },
		func() error { return m.sh(ctx, "nslookup denied.example >/dev/null 2>&1 || echo denied", "denied\n") },
		func() error { return m.browse(ctx) },
	}
}

func (m *member) browse(ctx context.Context) error {
	port, err := m.api.Expose(ctx, m.name, 80, client.PortSpec{})
	if err != nil {
		return err
	}
	reply, err := m.web.Do(must(http.NewRequestWithContext(ctx, http.MethodGet, port.URL, nil)))
	if err != nil {
		return err
	}
	defer reply.Body.Close()
	page, err := io.ReadAll(reply.Body)
	if err == nil && string(page) != m.text {
		err = fmt.Errorf("got the page %q", page)
	}
	return err
}

func (m *member) live(ctx context.Context, spec client.Spec, random *rand.Rand, all *sync.WaitGroup) error {
	err := only(m.api.Create(ctx, spec))
	all.Done()
	all.Wait()
	if err == nil {
		err = m.sh(ctx, "printf "+m.text+" | tee note >index.html && httpd", "")
	}
	calls := m.calls(ctx)
	random.Shuffle(len(calls), func(i, j int) { calls[i], calls[j] = calls[j], calls[i] })
	for i := 0; err == nil && i < len(calls); i += 2 {
		other := make(chan error, 1)
		go func() { other <- calls[i]() }()
		if i+1 < len(calls) {
			err = calls[i+1]()
		}
		if err = errors.Join(err, <-other); err == nil && i == 2 {
			err = errors.Join(only(m.api.Pause(ctx, m.name)), only(m.api.Resume(ctx, m.name)))
		}
	}
	if err == nil && random.IntN(3) == 0 {
		err = only(m.api.Kill(ctx, m.name))
	}
	return errors.Join(err, m.api.Remove(ctx, m.name))
}

// holdings returns this process's descriptors and goroutines.
func holdings() (descriptors []string, goroutines int) {
	for _, link := range must(filepath.Glob("/proc/self/fd/*")) {
		if target, err := os.Readlink(link); err == nil {
			descriptors = append(descriptors, target)
		}
	}
	return descriptors, pprof.Lookup("goroutine").Count()
}

// The daemon runs in this process, so that the race detector covers it and its
// goroutines can be counted. No other test may run meanwhile.
func TestTenSandboxesLeaveNothing(t *testing.T) {
	testenv.Long(t)
	testenv.RequireVM(t)
	ctx, cancel := context.WithTimeout(t.Context(), 5*patience)
	defer cancel()
	env, stateDir := testenv.S3(t), t.TempDir()
	t.Cleanup(must(testenv.WatchMonitors(stateDir)))
	agent := filepath.Join(filepath.Dir(must(os.Executable())), "snapd-guest")
	must(0, os.Symlink(testenv.Binary(t, "snapd-guest"), agent))
	defer func() { _ = os.Remove(agent) }()
	o := serveOptions{listen: "127.0.0.1:0", store: volume.Config{Store: env.Config, StateDir: stateDir, Log: slog.New(slog.NewTextHandler(t.Output(), nil))}}
	o.host.register(pflag.NewFlagSet("", pflag.PanicOnError))
	must(0, o.host.check())

	objstore.CloseIdleConnections()
	descriptors, goroutines := holdings()
	d := must(startDaemon(ctx, o))
	stop := sync.OnceValue(func() error { return d.stop(ctx) })
	defer func() { _ = stop() }()
	web := &http.Client{Transport: &http.Transport{DisableKeepAlives: true}}
	api := must(client.New(d.url, client.Options{HTTPClient: web}))
	const crowd = 10
	var created, lives sync.WaitGroup
	created.Add(crowd)
	for i := range crowd {
		m := &member{api: api, web: web, name: fmt.Sprint("box", i), text: fmt.Sprint("text-", i)}
		spec := client.Spec{Name: m.name, MemoryMiB: 256, Workspace: m.name, Mounts: []client.Mount{{Source: env.URL(m.name), Path: "/bucket"}}}
		lives.Go(func() {
			if err := m.live(ctx, spec, rand.New(rand.NewPCG(7, uint64(i))), &created); err != nil {
				t.Errorf("%s: %v", m.name, err)
			}
		})
	}
	lives.Wait()

	var stacks strings.Builder
	settles := func(what string, holds func() bool) {
		for start := time.Now(); ; time.Sleep(50 * time.Millisecond) {
			stacks.Reset()
			if must(0, pprof.Lookup("goroutine").WriteTo(&stacks, 1)); holds() {
				return
			} else if now, _ := holdings(); time.Since(start) > patience/4 {
				t.Fatalf("%s are left; before there were %d goroutines and %q, now %q and %s", what, goroutines, descriptors, now, &stacks)
			}
		}
	}
	settles("goroutines of a sandbox", func() bool {
		return !strings.Contains(stacks.String(), "sandbox.(*vm)") && !strings.Contains(stacks.String(), "guest/link.") && !strings.Contains(stacks.String(), "bucketfs.")
	})
	must(0, stop())
	settles("descriptors or goroutines", func() bool {
		open, running := holdings()
		return len(open) <= len(descriptors) && running <= goroutines
	})
	testenv.CheckNothingRemains(t, env, stateDir)
	if strings.Contains(string(must(os.ReadFile("/proc/self/mountinfo"))), stateDir) {
		t.Error("mounts are left")
	}
}

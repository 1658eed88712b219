package main

import (
	"bytes"
	"context"
	"crypto/rand"
	"errors"
	"fmt"
	"io"
	"log/slog"
	"os"
	"path/filepath"
	"strings"
	"time"

	"github.com/spf13/cobra"

	"wsfs/client"
	"wsfs/internal/cli"
	"wsfs/internal/fuse/holder"
	"wsfs/internal/storage/objstore"
	"wsfs/internal/storage/volume"
	"wsfs/internal/vmimage/boot"
)

const (
	demoSandbox = "demo"
	demoCount   = 20

	// demoTask writes numbers to one open file. Halfway through it waits for a signal file, so that
	// the pause happens in mid-task on a host of any speed.
	demoTask = `exec 3>> count.txt
for n in $(seq "$1"); do
	echo $n >&3
	if [ $n = $(($1 / 2)) ]; then
		touch /tmp/halfway
		until [ -e /tmp/go-on ]; do sleep 0.1; done
	fi
done`
)

// demo is a run of `snapd demo`. It uses two daemons, one after the other, as if on two hosts.
type demo struct {
	dir    string
	host   hostFlags
	daemon *service
	api    *client.Client

	job     client.Job
	archive bytes.Buffer
	sha256  string
}

type demoStep struct {
	Step    string  `json:"step"`
	Result  string  `json:"result"`
	Seconds float64 `json:"seconds"`
}

func (a *app) demoCommand() *cobra.Command {
	cmd := &cobra.Command{Use: "demo", Short: "Pause, move and resume a sample task, on a temporary store", Args: cobra.NoArgs}
	d := &demo{}
	d.host.register(cmd.Flags())
	return local(cmd, func(ctx context.Context, _ []string) (err error) {
		if err := d.host.check(); err != nil {
			return err
		}
		defer cli.FinishFirst()() // its VM and files must not be left behind
		if d.dir, err = os.MkdirTemp("", "wsfs-demo-"); err != nil {
			return err
		}
		defer func() { err = errors.Join(err, d.cleanUp(context.WithoutCancel(ctx))) }()
		var done []demoStep
		for i, step := range []struct {
			name string
			run  func(context.Context) (string, error)
		}{
			{"Start a daemon on a temporary store", d.serve},
			{"Boot a microVM on the workspace \"work\"", d.create},
			{"Start a task that counts into an open file", d.startTask},
			{"Pause it", d.pause},
			{"Throw the daemon and its state directory away, and start another", d.moveHost},
			{"Resume", d.resume},
			{"Let the task finish", d.finishTask},
			{"Persist the workspace", d.persist},
			{"Hydrate the archive into the workspace \"copy\", and compare", d.compare},
		} {
			began := time.Now()
			if !a.json() {
				fmt.Printf("%d. %s\n", i+1, step.name)
			}
			result, err := step.run(ctx)
			if err != nil {
				return err
			}
			done = append(done, demoStep{step.name, result, time.Since(began).Seconds()})
			if !a.json() {
				fmt.Printf("   %s [%.1f s]\n", result, done[i].Seconds)
			}
		}
		return a.print(done, func(io.Writer) {})
	})
}

func (d *demo) stateDir() string { return filepath.Join(d.dir, "state") }

func (d *demo) serve(ctx context.Context) (_ string, err error) {
	o := serveOptions{listen: "127.0.0.1:0", host: d.host, key: rand.Text(), store: volume.Config{
		Store:    objstore.Config{URL: filepath.Join(d.dir, "store")},
		StateDir: d.stateDir(),
		Log:      slog.New(slog.NewTextHandler(os.Stderr, &slog.HandlerOptions{Level: slog.LevelWarn})),
	}}
	if d.daemon, err = startDaemon(ctx, o); err != nil {
		return "", err
	}
	if d.api, err = client.New(d.daemon.url, client.Options{APIKey: o.key}); err != nil {
		return "", err
	}
	health, err := d.api.Health(ctx)
	return fmt.Sprintf("at %s, with %s", d.daemon.url, describeDriver(health)), err
}

func (d *demo) sh(ctx context.Context, script string) (string, error) {
	result, err := d.api.Run(ctx, demoSandbox, client.Command{Argv: []string{"sh", "-ec", script}})
	if err == nil && result.ExitCode != 0 {
		err = fmt.Errorf("%q exited with %d: %q", script, result.ExitCode, result.Stderr)
	}
	return strings.Join(strings.Fields(string(result.Stdout)), " "), err
}

func (d *demo) create(ctx context.Context) (string, error) {
	if _, err := d.api.Create(ctx, client.Spec{Name: demoSandbox, Image: boot.BusyboxHost, Workspace: "work", MemoryMiB: 256}); err != nil {
		return "", err
	}
	return d.sh(ctx, "echo it runs $(uname -sr)")
}

func (d *demo) startTask(ctx context.Context) (_ string, err error) {
	task := client.Command{Argv: []string{"sh", "-ec", demoTask, "task", fmt.Sprint(demoCount)}}
	if d.job, err = d.api.Detach(ctx, demoSandbox, task); err != nil {
		return "", err
	}
	return d.sh(ctx, fmt.Sprintf("until [ -e /tmp/halfway ]; do sleep 0.1; done; echo process %d has written; cat count.txt", d.job.PID))
}

// monitors counts the children of this process, which is the daemon, apart from its holder.
func (d *demo) monitors() (count int) {
	processes, _ := filepath.Glob("/proc/[0-9]*")
	for _, dir := range processes {
		// Both are empty if the process has ended.
		status, _ := os.ReadFile(dir + "/status")
		command, _ := os.ReadFile(dir + "/cmdline")
		if bytes.Contains(status, fmt.Appendf(nil, "\nPPid:\t%d\n", os.Getpid())) && !bytes.HasPrefix(command, []byte(holder.Name)) {
			count++
		}
	}
	return count
}

func (d *demo) pause(ctx context.Context) (string, error) {
	before := d.monitors()
	s, err := d.api.Pause(ctx, demoSandbox)
	if err != nil {
		return "", err
	}
	if after := d.monitors(); after != 0 {
		return "", fmt.Errorf("%d VM processes outlived the pause", after)
	}
	return fmt.Sprintf("it is %s; VM processes on this host: %d before, 0 now", s.State, before), nil
}

func (d *demo) moveHost(ctx context.Context) (string, error) {
	err := d.daemon.stop(ctx)
	d.daemon = nil
	if err := errors.Join(err, os.RemoveAll(d.stateDir())); err != nil {
		return "", err
	}
	if _, err := d.serve(ctx); err != nil {
		return "", err
	}
	return "at " + d.daemon.url + ", with nothing but the store", nil
}

func (d *demo) resume(ctx context.Context) (string, error) {
	if _, err := d.api.Resume(ctx, demoSandbox); err != nil {
		return "", err
	}
	return d.sh(ctx, fmt.Sprintf("echo process %d still has open; readlink -v /proc/%[1]d/fd/3", d.job.PID))
}

func (d *demo) finishTask(ctx context.Context) (string, error) {
	if _, err := d.sh(ctx, "touch /tmp/go-on"); err != nil {
		return "", err
	}
	if _, err := d.api.Wait(ctx, demoSandbox, d.job.ID); err != nil {
		return "", err
	}
	return d.sh(ctx, fmt.Sprintf("seq %d | cmp - count.txt; echo no number is missing or repeated:; cat count.txt", demoCount))
}

func (d *demo) persist(ctx context.Context) (string, error) {
	summary, err := d.api.Persist(ctx, client.OfSandbox(demoSandbox), &d.archive, client.PersistOptions{})
	d.sha256 = summary.SHA256
	return fmt.Sprintf("a tar.zst of %d bytes, SHA-256 %.16s...", summary.ArchiveBytes, summary.SHA256), err
}

func (d *demo) compare(ctx context.Context) (string, error) {
	if _, err := d.api.Hydrate(ctx, client.OfWorkspace("copy"), &d.archive, client.HydrateOptions{}); err != nil {
		return "", err
	}
	again, err := d.api.Persist(ctx, client.OfWorkspace("copy"), io.Discard, client.PersistOptions{})
	if err == nil && again.SHA256 != d.sha256 {
		err = errors.New("the copy differs from the workspace")
	}
	return "identical: the copy persists to the very same bytes", err
}

func (d *demo) cleanUp(ctx context.Context) (err error) {
	if d.daemon != nil {
		if err = d.api.Remove(ctx, demoSandbox); client.CodeOf(err) == client.CodeNotFound {
			err = nil
		} else if err != nil {
			// A daemon leaves a VM that it cannot pause running, and nobody would adopt this one.
			_, _ = d.api.Kill(ctx, demoSandbox)
		}
		err = errors.Join(err, d.daemon.stop(ctx))
	}
	return errors.Join(err, os.RemoveAll(d.dir))
}

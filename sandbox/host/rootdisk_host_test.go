package host

import (
	"context"
	"encoding/json"
	"errors"
	"fmt"
	"net"
	"os"
	"path/filepath"
	"testing"
	"time"

	"golang.org/x/sys/unix"

	"wsfs/internal/guest/link"
	"wsfs/internal/guest/proto"
	"wsfs/internal/testenv"
	"wsfs/internal/vmimage/boot"
	"wsfs/sandbox/internal/guest"
	"wsfs/sandbox/vmm"
)

// askQEMU decodes the answer to a query into result.
func askQEMU(ctx context.Context, machine vmm.Machine, query string, result any) {
	conn := must(machine.(interface {
		DialSocket(context.Context, string) (net.Conn, error)
	}).DialSocket(ctx, "qmp.sock"))
	defer conn.Close()
	defer context.AfterFunc(ctx, func() { _ = conn.Close() })()
	must(fmt.Fprintf(conn, `{"execute":"qmp_capabilities"}{"execute":%q,"id":1}`, query))
	for replies := json.NewDecoder(conn); ; {
		var reply struct {
			ID     int
			Return json.RawMessage
		}
		if must(0, replies.Decode(&reply)); reply.ID == 1 {
			must(0, json.Unmarshal(reply.Return, result))
			return
		}
	}
}

func TestOnQEMUAGuestsWritesOutlastAFullHostDiskAndAreFlushed(t *testing.T) {
	testenv.RequireVM(t)
	testenv.RequireRoot(t) // to mount a small filesystem
	ctx, cancel := context.WithTimeout(t.Context(), 4*time.Minute)
	defer cancel()
	h := &Host{opts: Options{GuestDir: must(boot.DefaultDir()), Accelerator: vmm.TCG}}
	h.kernel, h.opts.Agent = must(boot.LoadKernel(h.opts.GuestDir)), testenv.Binary(t, "snapd-guest")
	must(0, h.choose(ctx))

	// Only the root disk is on the small filesystem.
	dir, small := t.TempDir(), t.TempDir()
	must(0, unix.Mount("tmpfs", small, "tmpfs", 0, "size=32m"))
	defer func() { must(0, unix.Unmount(small, unix.MNT_DETACH)) }()
	must(0, errors.Join(h.makeTestDisks(ctx, small), h.PlaceKernel(dir)))
	for _, name := range []string{vmm.ImageFile, vmm.DiskFile} {
		must(0, os.Symlink(filepath.Join(small, name), filepath.Join(dir, name)))
	}
	machine := must(h.Boot(ctx, dir, vmm.Shape{MemoryMiB: testShape.MemoryMiB, CPUs: 1, Streams: 1}))
	defer machine.Kill()
	agent := link.NewClient(guest.Dialer(machine, proto.ControlStream))
	defer agent.Close()
	must(0, guest.AwaitAgent(ctx, machine, agent))
	flushes := func() (count int) {
		var drives []struct {
			Stats struct {
				Flushes int `json:"flush_operations"`
			}
		}
		askQEMU(ctx, machine, "query-blockstats", &drives)
		for _, drive := range drives {
			count += drive.Stats.Flushes
		}
		return count
	}
	flushesBefore := flushes()

	ballast := filepath.Join(small, "ballast")
	if err := os.WriteFile(ballast, make([]byte, 32<<20), 0o600); !errors.Is(err, unix.ENOSPC) {
		t.Fatalf("filling the disk: got %v", err)
	}
	// Like most programs, this one would not hear of a write that failed later.
	const script = "cp /bin/busybox /copy; sync; echo 3 > /proc/sys/vm/drop_caches; cmp /bin/busybox /copy"
	ended := make(chan proto.Job, 1)
	go func() {
		defer close(ended)
		if _, err := agent.Start(ctx, proto.Start{ID: "copy", Argv: []string{"/bin/sh", "-ec", script}, Env: []string{"PATH=/bin"}, Dir: "/"}); err == nil {
			job, _ := agent.Wait(ctx, "copy", time.Hour) // after an error it is not done
			ended <- job
		}
	}()
	for vm := (struct{ Status string }{}); vm.Status != "io-error"; askQEMU(ctx, machine, "query-status", &vm) {
		select {
		case job := <-ended:
			t.Fatalf("the copy ended while the host's disk was full: %+v", job)
		case <-time.After(20 * time.Millisecond):
		}
	}
	// The write also outlasts a save, which a pause makes and may then undo.
	must(0, errors.Join(machine.Save(ctx), machine.Continue(ctx)))
	for vm := (struct{ Status string }{}); vm.Status != "io-error"; askQEMU(ctx, machine, "query-status", &vm) {
		time.Sleep(20 * time.Millisecond)
	}
	must(0, os.Remove(ballast))
	if job := <-ended; !job.Done || job.ExitCode != 0 {
		t.Errorf("once there was room, the copy ended with %+v", job)
	}
	if flushes() == flushesBefore {
		t.Error("the guest's sync did not reach the host's disk")
	}
}

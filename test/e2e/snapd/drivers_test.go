package snapd_test

import (
	"os"
	"path/filepath"
	"strings"
	"testing"

	"golang.org/x/sys/unix"

	"wsfs/internal/testenv"
	"wsfs/internal/vmimage/boot"
)

// brokenFirecracker tells its version, and fails to start. It counts its starts
// in a file beside itself.
func brokenFirecracker(t *testing.T, version string) (path string, starts func() int) {
	path = filepath.Join(t.TempDir(), "firecracker")
	script := "#!/bin/sh\ncase $1 in --*version) echo v" + version + ";; *) echo >> \"$0.starts\"; echo out of order; exit 1;; esac\n"
	must(0, os.WriteFile(path, []byte(script), 0o755))
	return path, func() int {
		lines, _ := os.ReadFile(path + ".starts")
		return len(lines)
	}
}

func TestWrongDriverSettingsAreRefused(t *testing.T) {
	testenv.RequireVM(t)
	s := newShell(t, testenv.Dir(t), "SNAPD_FIRECRACKER=")
	old, _ := brokenFirecracker(t, "1.9.1")
	recent, _ := brokenFirecracker(t, "1.16.1")
	for _, c := range []struct {
		status      int
		flags, want string
	}{
		{2, "--driver xen", "firecracker or qemu"},
		{2, "--cpu-model z80", "x86-64-v2"},
		{2, "--driver firecracker --accel tcg", "needs KVM"},
		{2, "--driver qemu --jailer j --jailer-user 1:1", "--driver qemu"},
		{2, "--jailer j", "--jailer-user"},
		{2, "--jailer j --jailer-user 0:0", "above 0"},
		{2, "--jailer j --jailer-user nobody", "UID:GID"},
		{2, "--driver qemu --older-firecracker f", "--driver qemu"},
		{2, "--older-jailer j", "--older-firecracker"},
		{2, "--jailer j --jailer-user 1:1 --older-firecracker f", "--older-jailer"},
		{1, "--firecracker " + recent + " --older-firecracker " + old + ".missing", "--older-firecracker: find Firecracker"},
		{1, "--firecracker " + old + ".missing", "no such file"},
		{1, "--firecracker " + old, "1.16 or later"},
		{1, "--firecracker " + recent + " --jailer " + old + " --jailer-user 1:1", "one release"},
	} {
		contains(t, s.fails(c.status, append([]string{"serve", "--listen", "127.0.0.1:0"}, strings.Fields(c.flags)...)...), c.want)
	}
}

func TestAFirecrackerThatCannotBootIsPassedOver(t *testing.T) {
	testenv.RequireVM(t)
	if unix.Access("/dev/kvm", unix.R_OK|unix.W_OK) != nil {
		t.Skip("without /dev/kvm, Firecracker is not tried")
	}
	// What is known of QEMU is carried over, which spares a wait where KVM hangs.
	installed, guestDir := must(boot.DefaultDir()), t.TempDir()
	must(0, os.Symlink(filepath.Join(installed, "kernel"), filepath.Join(guestDir, "kernel")))
	_ = os.CopyFS(filepath.Join(guestDir, "probes"), os.DirFS(filepath.Join(installed, "probes")))
	path, starts := brokenFirecracker(t, "1.16.1")
	env := testenv.Dir(t)
	shell := func() *shell { return newShell(t, env, "SNAPD_GUEST_DIR="+guestDir, "SNAPD_FIRECRACKER="+path) }
	for range 2 {
		health := must(shell().serve().api.Health(t.Context()))
		equal(t, "driver", health.Driver, "qemu")
		contains(t, health.Reason, "Firecracker: on KVM a test VM did not boot", "out of order", "QEMU: ")
		equal(t, "tries", starts(), 1)
	}
	contains(t, shell().fails(1, "serve", "--listen", "127.0.0.1:0", "--driver", "firecracker"), "out of order")
	equal(t, "tries, once there is no other choice", starts(), 2)
}

func TestDoctorFindsAQEMUThatBootsButCannotRestore(t *testing.T) {
	testenv.Long(t) // TestDoctor runs the same check on a sound QEMU
	testenv.RequireVM(t)
	t.Parallel()
	s := newShell(t, testenv.Dir(t), firstOnPath(wrapQEMU(t, "echo out of order; exit 1")))
	o := s.try(nil, "snapd", "doctor", "--driver", "qemu", "--accel", "tcg")
	equal(t, "doctor's status", o.status, 1)
	contains(t, o.stdout, "FAIL", "could not be restored", "out of order")
}

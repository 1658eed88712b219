package snapd_test

import (
	"errors"
	"fmt"
	"os"
	"os/exec"
	"path/filepath"
	"slices"
	"strings"
	"syscall"
	"testing"

	"wsfs/client"
	"wsfs/internal/testenv"
	"wsfs/sandbox/vmm"
)

const qemuProgram = "qemu-system-x86_64"

// wrapQEMU returns a directory whose QEMU is the installed one, except that it
// runs a line of shell before it restores a VM.
func wrapQEMU(t *testing.T, beforeRestore string) string {
	dir := t.TempDir()
	script := fmt.Sprintf("#!/bin/sh\ncase \"$*\" in *-incoming*) %s;; esac\nexec '%s' \"$@\"\n", beforeRestore, testenv.Tool(t, qemuProgram))
	must(0, os.WriteFile(filepath.Join(dir, qemuProgram), []byte(script), 0o755))
	return dir
}

func firstOnPath(dir string) string { return "PATH=" + dir + ":" + os.Getenv("PATH") }

func TestAVMThatTheReleasePausedResumes(t *testing.T) {
	testenv.Long(t)
	t.Parallel()
	// The host has been upgraded too, and its QEMU has firmware of another size.
	firmware := t.TempDir()
	must(0, os.WriteFile(filepath.Join(firmware, "bios-microvm.bin"), make([]byte, 256<<10), 0o644))
	upgraded := wrapQEMU(t, `set -- -L '`+firmware+`' "$@"`)
	pauseAndUpgrade(t, testenv.ReleasedSnapd(t), filepath.Dir(testenv.Tool(t, qemuProgram)), upgraded)
}

// The release's VMs map their memory shared, and run on whole files until they next resume.
func TestAVMThatTheReleaseStartedOutlivesAnUpgrade(t *testing.T) {
	testenv.Long(t)
	testenv.RequireMount(t)
	t.Parallel()
	program := filepath.Join(t.TempDir(), "snapd")
	must(0, os.Symlink(testenv.ReleasedSnapd(t), program))
	s := newShell(t, testenv.S3(t))
	serve := s.command("snapd", "serve", "--json", "--listen", "127.0.0.1:0", "--driver", "qemu", "--accel", "tcg")
	serve.Path, serve.Args[0] = program, program
	d := s.start(serve)
	d.create("box")
	d.sh("box", addData)
	monitors := fmt.Sprint(d.monitors())

	must(0, errors.Join(os.Remove(program), os.Symlink(testenv.Binary(t, "snapd"), program), d.process.Process.Signal(syscall.SIGUSR2)))
	d.awaitURL()
	d.sh("box", addData)
	d.snapd("checkpoint", "create", "box", "upgraded")
	d.sh("box", addData)
	equal(t, "monitors", fmt.Sprint(d.monitors()), monitors)
	d.snapd("pause", "box")
	d.snapd("resume", "box")
	equal(t, "it is served", d.isServed(), true)
	equal(t, "files that are right", d.sh("box", checkData), "6\n")
	d.snapd("rollback", "box", "upgraded")
	equal(t, "files that are right at the checkpoint", d.sh("box", checkData), "4\n")
}

// TestQEMUUpgrades needs later QEMUs than the installed one. SNAPD_TEST_QEMUS lists
// their directories as PATH does, oldest first.
func TestQEMUUpgrades(t *testing.T) {
	later := filepath.SplitList(os.Getenv("SNAPD_TEST_QEMUS"))
	if len(later) == 0 {
		t.Skip("SNAPD_TEST_QEMUS is not set")
	}
	dirs := slices.Insert(later, 0, filepath.Dir(testenv.Tool(t, qemuProgram)))
	version := func(dir string) string {
		return vmm.FindVersion(must(exec.CommandContext(t.Context(), filepath.Join(dir, qemuProgram), "--version").Output()))
	}
	for i, from := range dirs {
		for _, to := range dirs[max(i, 1):] {
			name := version(from) + " to " + version(to)
			t.Run(name, func(t *testing.T) { pauseAndUpgrade(t, testenv.Binary(t, "snapd"), from, to) })
			// The release cannot pause on QEMU 11.
			if vmm.Release(version(from))[0] < 11 {
				t.Run(name+" from the release", func(t *testing.T) { pauseAndUpgrade(t, testenv.ReleasedSnapd(t), from, to) })
			}
		}
	}
}

// halfWriter keeps a file open on the bucket mount until /tmp/finish appears.
const halfWriter = `{ echo first half; until [ -e /tmp/finish ]; do sleep 0.2; done; echo second half; } | tee /mnt/bucket/report`

// pauseAndUpgrade pauses a VM in mid-task with one snapd and the QEMU in one
// directory. It goes on with today's snapd, and the QEMU in another.
func pauseAndUpgrade(t *testing.T, oldSnapd, oldQEMU, newQEMU string) {
	env := testenv.S3(t)
	putObject(t, env, "data/report", "the last report\n")
	old := func(s *shell, args ...string) *exec.Cmd {
		cmd := s.command("snapd", args...)
		cmd.Path, cmd.Args[0] = oldSnapd, oldSnapd
		return cmd
	}
	s := newShell(t, env, firstOnPath(oldQEMU))
	d := s.start(old(s, "serve", "--json", "--listen", "127.0.0.1:0", "--driver", "qemu", "--accel", "tcg"))
	run := func(args ...string) string {
		t.Helper()
		var stderr strings.Builder
		cmd := old(d.shell, args...)
		cmd.Stderr = &stderr
		out, err := cmd.Output()
		if err != nil {
			t.Fatalf("the old snapd %q: %v: %s", args, err, &stderr)
		}
		return strings.TrimSpace(string(out))
	}
	run("create", "box", "--memory", "256", "--workspace", "work", "--mount", env.URL("data")+":/mnt/bucket")
	writer := run("exec", "box", "--detach", "--", "sh", "-ec", halfWriter)
	task := run("exec", "box", "--detach", "--", "sh", "-ec", counter)
	run("exec", "box", "--timeout", patience.String(), "--", "sh", "-ec",
		"echo disk > /root/note; echo memory > /dev/shm/note; until [ -s count ] && grep -q first /mnt/bucket/report; do sleep 0.1; done")
	run("pause", "box")
	equal(t, "the old daemon's exit status", d.signal(syscall.SIGTERM), 0)

	// The VM keeps its old agent until it is stopped.
	d = newShell(t, env, firstOnPath(newQEMU)).serve("--driver", "qemu", "--accel", "tcg")
	equal(t, "state", d.state("box"), client.Paused)
	contains(t, d.fails(1, "jobs", "box"), "snapd resume box")
	contains(t, d.snapd("cp", "box:count", "-"), "1")
	d.snapd("resume", "box")
	d.countsOn("box")
	d.finishCounter("box", task)
	equal(t, "the object, while its file is half written", object(t, env, "data/report"), "the last report\n")
	equal(t, "the notes", d.sh("box", "echo 3 > /proc/sys/vm/drop_caches; cat /root/note /dev/shm/note"), "disk\nmemory\n")
	equal(t, "exec", d.try([]byte("input"), "snapd", "exec", "box", "-i", "--", "sh", "-c", "cat; printf error >&2; exit 3"), outcome{"input", "error", 3})
	equal(t, "logs", d.snapd("logs", "box", writer), "first half\n")

	local := t.TempDir()
	must(0, os.WriteFile(local+"/sent", []byte("copied\n"), 0o644))
	d.snapd("cp", local+"/sent", "box:/root/copy")
	d.snapd("cp", "box:/root/copy", local+"/back")
	equal(t, "the file that was copied in and out", string(must(os.ReadFile(local+"/back"))), "copied\n")
	d.snapd("cp", local, "box:tree")
	d.snapd("cp", "box:tree", local+"/tree")
	equal(t, "a file of the tree that was copied in and out", string(must(os.ReadFile(local+"/tree/sent"))), "copied\n")

	d.snapd("pause", "box")
	d.nothingRemains()
	equal(t, "logs during the pause", d.snapd("logs", "box", writer), "first half\n")
	d.snapd("resume", "box")
	d.sh("box", "echo workspace > note; touch /tmp/finish")
	equal(t, "the writer's output", d.snapd("attach", "box", writer), "first half\nsecond half\n")
	equal(t, "the finished object", object(t, env, "data/report"), "first half\nsecond half\n")

	d.snapd("stop", "box")
	d.snapd("start", "box")
	equal(t, "the files after a boot", d.sh("box", "test ! -e /dev/shm/note; cat /root/note /root/copy note /mnt/bucket/report"),
		"disk\ncopied\nworkspace\nfirst half\nsecond half\n")
}

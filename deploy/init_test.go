package deploy

import (
	"bufio"
	"fmt"
	"net/http"
	"os"
	"os/exec"
	"path/filepath"
	"slices"
	"strconv"
	"strings"
	"syscall"
	"testing"

	"wsfs/internal/testenv"
	"wsfs/internal/testenv/hosts"
)

// asContainer makes cmd the first process of a namespace, which ends with the test.
func asContainer(t *testing.T, cmd *exec.Cmd) {
	testenv.RequireRoot(t)
	cmd.SysProcAttr = &syscall.SysProcAttr{Cloneflags: syscall.CLONE_NEWPID}
	must(0, cmd.Start())
	t.Cleanup(func() { _, _ = cmd.Process.Kill(), cmd.Wait() }) // it may have ended
}

// children returns the children of a process that have a name, zombies included.
func children(parent *exec.Cmd, name string) (pids []int) {
	for _, path := range must(filepath.Glob("/proc/[0-9]*/status")) {
		status, _ := os.ReadFile(path) // it may have ended
		if strings.HasPrefix(string(status), "Name:\t"+name+"\n") && strings.Contains(string(status), fmt.Sprintf("\nPPid:\t%d\n", parent.Process.Pid)) {
			pids = append(pids, must(strconv.Atoi(filepath.Base(filepath.Dir(path)))))
		}
	}
	return pids
}

func TestInit(t *testing.T) {
	host := hosts.New(t, testenv.Dir(t))
	// The first run leaves an orphan and is killed, the second fails as a panic does, and the third stays.
	cmd := host.Program("./wsfs-init", "bash", "-c", `cd "$0"
		if mkdir 1 2>/dev/null; then tail -f /dev/null & kill -KILL $$; fi
		if mkdir 2 2>/dev/null; then exit 2; fi
		trap 'echo USR2' USR2
		trap 'echo TERM; exit 7' TERM
		echo up
		while :; do sleep 0.05; done`, t.TempDir())
	lines := bufio.NewScanner(must(cmd.StdoutPipe()))
	asContainer(t, cmd)
	await := func(want string) {
		t.Helper()
		if !lines.Scan() || lines.Text() != want {
			t.Fatalf("got %q, want %q", lines.Text(), want)
		}
	}
	await("up")

	testenv.Eventually(t, "the orphan to have outlived its parent", func() bool { return len(children(cmd, "tail")) == 1 })
	must(0, syscall.Kill(children(cmd, "tail")[0], syscall.SIGKILL))
	testenv.Eventually(t, "the orphan to be reaped", func() bool { return len(children(cmd, "tail")) == 0 })

	must(0, cmd.Process.Signal(syscall.SIGUSR2))
	await("USR2")
	must(0, cmd.Process.Signal(syscall.SIGTERM))
	await("TERM")
	if err := cmd.Wait(); cmd.ProcessState.ExitCode() != 7 {
		t.Errorf("it must wait for the program, and exit as that does: %v", err)
	}

	for script, want := range map[string]int{"exit 0": 0, "exit 2": 2} {
		if r := host.Finish(host.Program("./wsfs-init", "sh", "-c", script)); r.Code != want {
			t.Errorf("%s at the start: %s", script, r)
		}
	}
}

// This plays the kubelet to the DaemonSet's container, with other ports and directories.
func TestTheLifeOfASnapdPod(t *testing.T) {
	testenv.RequireVM(t)
	t.Parallel()
	all := objects()
	c := all[slices.IndexFunc(all, func(o object) bool { return o.Kind == "DaemonSet" && o.Metadata.Name == "snapd" })].Spec.Template.Spec.Containers[0]
	host := hosts.New(t, testenv.Dir(t))
	changes, ports := []string{"$(POD_IP)", "127.0.0.1", "$(NODE_NAME)", "node-1"}, map[string]string{}
	for _, p := range c.Ports {
		ports[p.Name] = freePort()
		changes = append(changes, "=:"+p.Number, "=127.0.0.1:"+ports[p.Name], ":"+p.Number, ":"+ports[p.Name])
	}
	args := slices.Concat(c.Command[1:], c.Args, []string{"--accel=tcg"})
	for i := range args {
		args[i] = strings.NewReplacer(changes...).Replace(args[i])
	}
	for _, v := range c.Env {
		if v.Value != "" && v.Name != "WSFS_STATE_DIR" {
			host.Vars = append(host.Vars, v.Name+"="+v.Value)
		}
	}
	testenv.Binary(t, "snapd-guest")
	snapd := testenv.Binary(t, "snapd")
	if help := host.Finish(host.Program(snapd, "drain", "--help")); !strings.Contains(help.Stdout, "127.0.0.1:"+c.Ports[0].Number) {
		t.Errorf("the hook would not find the API on port %s: %s", c.Ports[0].Number, help)
	}
	host.Vars = append(host.Vars, "SNAPD_API_KEY=0123456789abcdef0123456789abcdef", "SNAPD_URL=http://127.0.0.1:"+ports["api"],
		"PATH="+filepath.Dir(snapd)+":"+os.Getenv("PATH"))

	cmd := host.Program("./"+c.Command[0], args...)
	log := must(os.Create(filepath.Join(t.TempDir(), "log")))
	defer log.Close()
	cmd.Stderr = log
	asContainer(t, cmd)
	t.Cleanup(func() {
		if t.Failed() {
			t.Log(read(log.Name()))
		}
	})
	passes := func(p probe) bool {
		reply, err := http.Get("http://127.0.0.1:" + ports[p.Get.Port] + p.Get.Path)
		return err == nil && reply.Body.Close() == nil && reply.StatusCode == http.StatusOK
	}
	up := func() bool { return passes(c.Startup) && passes(c.Liveness) && passes(c.Readiness) }
	testenv.Eventually(t, "the probes", up)

	crashed := children(cmd, "snapd")[0]
	must(0, syscall.Kill(crashed, syscall.SIGKILL))
	testenv.Eventually(t, "the next daemon", func() bool { return !slices.Contains(children(cmd, "snapd"), crashed) && up() })

	hook := c.Lifecycle.PreStop.Exec.Command
	if r := host.Finish(host.Program(testenv.Binary(t, hook[0]), hook[1:]...)); r.Code != 0 || !strings.Contains(r.Stdout, "node-1") {
		t.Errorf("the hook: %s", r)
	}
	if passes(c.Readiness) || !passes(c.Liveness) {
		t.Error("a drained pod must be alive, and not ready")
	}
	must(0, cmd.Process.Signal(syscall.SIGTERM))
	if err := cmd.Wait(); err != nil {
		t.Error(err)
	}
}

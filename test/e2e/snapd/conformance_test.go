package snapd_test

import (
	"bytes"
	"fmt"
	"math/rand/v2"
	"net"
	"os"
	"path/filepath"
	"slices"
	"strconv"
	"strings"
	"testing"
	"time"

	"wsfs/client"
	"wsfs/internal/testenv"
)

// jailUser is an ID that no account is likely to have.
const jailUser = "61234"

// TestConformance holds every driver to the same behaviour. Firecracker runs if
// SNAPD_FIRECRACKER names it, and also under the jailer that SNAPD_TEST_JAILER
// names. Then it must work, and so must QEMU on KVM.
func TestConformance(t *testing.T) {
	t.Parallel()
	firecracker, jailer := os.Getenv("SNAPD_FIRECRACKER"), os.Getenv("SNAPD_TEST_JAILER")
	accelerator := "auto"
	if firecracker != "" {
		accelerator = "kvm"
	}
	for _, target := range []struct {
		name, driver, needs string
		flags               []string
	}{
		{"qemu", "qemu", "", []string{"--accel", accelerator}},
		{"firecracker", "firecracker", "SNAPD_FIRECRACKER", []string{"--firecracker", firecracker}},
		{"jailer", "firecracker", "SNAPD_TEST_JAILER", []string{"--jailer", jailer, "--jailer-user", jailUser + ":" + jailUser}},
	} {
		t.Run(target.name, func(t *testing.T) {
			if target.needs != "" && os.Getenv(target.needs) == "" {
				t.Skip(target.needs + " is not set")
			}
			// Each mode has a CPU model of its own, which spares a third run.
			for _, mode := range [][2]string{{"fuse", "host"}, {"bridge", "x86-64-v2"}} {
				t.Run(mode[0], func(t *testing.T) {
					if mode[0] == "bridge" && target.needs == "" {
						testenv.Long(t) // TestABridgedWorkspace runs the bridge on QEMU
					}
					c := &conformance{driver: target.driver, jailed: target.name == "jailer", mode: mode[0], cpuModel: mode[1]}
					c.flags = append([]string{"--driver", target.driver, "--cpu-model", c.cpuModel}, target.flags...)
					c.run(t)
				})
			}
		})
	}
}

// conformance is one sandbox's way through the suite.
type conformance struct {
	driver, mode, cpuModel string
	jailed                 bool
	flags                  []string // of serve

	daemons [2]*daemon // the first has the sandbox
	counter string     // the job
	noise   []byte
	webPort int // of a server on the host, which the guest may reach
}

func (c *conformance) run(t *testing.T) {
	env := testenv.MinIO(t)
	c.webPort, _ = tcpServer(t, "127.0.0.1", func(conn *net.TCPConn) { fmt.Fprint(conn, "reached") })
	c.flags = append(c.flags, "--config", newPolicy(t, loopbackOnly).path("config.yaml"))
	c.daemons = [2]*daemon{newDaemon(t, env, c.flags...), newDaemon(t, env, c.flags...)}
	c.noise = make([]byte, 1<<20+12345)
	must(rand.NewChaCha8([32]byte{1}).Read(c.noise))
	type step struct {
		name string
		run  func(*daemon)
	}
	steps := []step{
		{"boot", c.boot},
		{"exec", c.exec},
		{"workspace", c.workspace},
		{"pause in mid-write", c.firstPause},
		{"fork", c.fork},
	}
	// The other tests of this package do the rest on QEMU.
	if c.driver != "qemu" || testenv.IsLong() {
		steps = append(steps, []step{
			{"second pause", c.secondPause},
			{"bucket", c.bucket},
			{"file calls", c.fileCalls},
			{"ports and egress", c.network},
			{"checkpoint and rollback", c.checkpoint},
			{"persist and hydrate", c.archive},
			{"stop and start", c.restart},
			{"death of the host", c.crash},
			{"remove", c.remove},
		}...)
	}
	for _, step := range steps {
		if !t.Run(step.name, func(t *testing.T) { step.run(c.daemons[0].in(t)) }) {
			return
		}
	}
}

// monitor returns the daemon's only child. A jailed one has no directory that
// shell.monitors could know it by.
func (c *conformance) monitor(d *daemon) string {
	d.t.Helper()
	var pids []int
	testenv.Eventually(d.t, "the daemon has one monitor", func() bool {
		pids = childrenOf(d.process.Process.Pid)
		return len(pids) == 1
	})
	return "/proc/" + strconv.Itoa(pids[0])
}

func (c *conformance) nothingRemains(d *daemon) {
	d.t.Helper()
	equal(d.t, "the daemon's children", len(childrenOf(d.process.Process.Pid)), 0)
	d.nothingRemains()
}

func (c *conformance) boot(d *daemon) {
	health := must(d.api.Health(d.t.Context()))
	d.t.Logf("%+v", health)
	equal(d.t, "how VMs run", fmt.Sprint(health.Driver, health.CPUModel, health.Jailed), fmt.Sprint(c.driver, c.cpuModel, c.jailed))
	spec := []string{"--workspace", "work", "--workspace-mode", c.mode, "--egress", fmt.Sprint("files.test:", c.webPort)}
	if d.env.Bucket != "" {
		spec = append(spec, "--mount", d.env.URL("objects")+":/mnt/bucket")
	}
	// The second comes from the template that the first leaves, unless the seed fits.
	d.plantTemplate()
	d.snapd(slices.Concat([]string{"run", "--memory", "256"}, spec, []string{"--", "true"})...)
	d.create("box", spec...)
	monitor := c.monitor(d)
	status := string(must(os.ReadFile(monitor + "/status")))
	contains(d.t, status, "Seccomp:\t2")
	equal(d.t, "the monitor's environment", string(must(os.ReadFile(monitor+"/environ"))), "")
	equal(d.t, "its memory is served", strings.Contains(string(must(os.ReadFile(monitor+"/maps"))), "/memory-"), !c.jailed)
	if c.jailed {
		contains(d.t, status, "Uid:\t"+jailUser, "Gid:\t"+jailUser, "CapEff:\t0000000000000000")
		equal(d.t, "directories of the host in the jail", fmt.Sprint(must(filepath.Glob(monitor+"/root/[eu][ts][cr]"))), "[]")
		must(os.Stat(monitor + "/root/disk.ext4"))
	}
	flags := strings.Fields(d.sh("box", "test -c /dev/net/tun; grep -m1 ^flags /proc/cpuinfo"))
	equal(d.t, "the guest has SSE4.2 and AES", slices.Contains(flags, "sse4_2") && slices.Contains(flags, "aes"), true)
	if health.Accelerator == "tcg" {
		equal(d.t, "the emulator claims fast strings", slices.Contains(flags, "erms") || slices.Contains(flags, "fsrm"), false)
	}
	if c.cpuModel != "host" {
		for _, hidden := range []string{"avx", "xsave", "bmi1", "rdrand", "movbe"} {
			equal(d.t, "the baseline has "+hidden, slices.Contains(flags, hidden), false)
		}
	}
}

func (c *conformance) exec(d *daemon) {
	o := d.try(c.noise, "snapd", "exec", "box", "-i", "--", "sh", "-c", "tee /root/noise; printf 'a\\000b' >&2; exit 3")
	equal(d.t, "stdout is stdin", o.stdout == string(c.noise), true)
	equal(d.t, "stderr", o.stderr, "a\x00b")
	equal(d.t, "exit status", o.status, 3)
}

func (c *conformance) workspace(d *daemon) {
	d.sh("box", "mkdir dir; cp /root/noise dir/new; mv dir/new dir/noise; ln -s dir/noise link; echo gone > gone; rm gone")
	equal(d.t, "names", d.sh("box", "sync; echo 3 > /proc/sys/vm/drop_caches; cmp link /root/noise; ls . dir"), ".:\ndir\nlink\n\ndir:\nnoise\n")
}

// move pauses the sandbox while it writes, and resumes it on the other daemon.
func (c *conformance) move(d *daemon) *daemon {
	d.t.Helper()
	d.countsOn("box")
	d.snapd("pause", "box")
	c.nothingRemains(d)
	slices.Reverse(c.daemons[:])
	d = c.daemons[0].in(d.t)
	equal(d.t, "state", d.state("box"), client.Paused)
	d.snapd("resume", "box")
	return d
}

func (c *conformance) firstPause(d *daemon) {
	c.counter = d.detach("box", counter)
	d.sh("box", "date -s 2001-01-01")
	before := time.Now()
	d = c.move(d)
	// It is behind by as long as the call that set it took, so not by the pause.
	if guest := time.Unix(decode[int64](d.sh("box", "date +%s")), 0); guest.Before(before.Add(-time.Second)) || time.Until(guest) > patience {
		d.t.Errorf("the guest's clock shows %v at %v", guest, time.Now())
	}
}

func (c *conformance) fork(d *daemon) {
	d.countsOn("box")
	d.snapd("fork", "box", "copy", "--share-mounts")
	d.countsOn("copy")
	d.sh("copy", "touch only-here; cmp dir/noise /root/noise")
	d.finishCounter("copy", c.counter)
	d.snapd("rm", "copy")
	d.sh("box", "test ! -e only-here; test ! -e /tmp/stop")
}

func (c *conformance) secondPause(d *daemon) {
	d = c.move(d)
	d.countsOn("box")
	d.finishCounter("box", c.counter)
	d.sh("box", "echo 3 > /proc/sys/vm/drop_caches; cmp dir/noise /root/noise")
}

func (c *conformance) bucket(d *daemon) {
	if d.env.Bucket == "" {
		d.t.Skip("there is no MinIO")
	}
	d.sh("box", "cp /root/noise /mnt/bucket/noise; echo 3 > /proc/sys/vm/drop_caches; cmp /root/noise /mnt/bucket/noise")
	equal(d.t, "the object is the file", object(d.t, d.env, "objects/noise") == string(c.noise), true)
}

func (c *conformance) fileCalls(d *daemon) {
	d.run(c.noise, "snapd", "cp", "-", "box:/root/copied")
	d.sh("box", "cmp /root/copied /root/noise")
	equal(d.t, "the file comes back whole", d.snapd("cp", "box:dir/noise", "-") == string(c.noise), true)
}

func (c *conformance) network(d *daemon) {
	equal(d.t, "egress", d.sh("box", fmt.Sprintf("mkdir /srv; echo served > /srv/index.html; httpd -p 80 -h /srv; nc files.test %d", c.webPort)), "reached")
	equal(d.t, "the exposed port", visit(d.expose("box", 80).URL), "200 served")
}

func (c *conformance) checkpoint(d *daemon) {
	const notes = "/dev/shm/note /root/note note"
	d.sh("box", "echo then | tee "+notes)
	d.snapd("checkpoint", "create", "box", "saved")
	d.sh("box", "echo later | tee "+notes)
	d.snapd("rollback", "box", "saved")
	equal(d.t, "memory, disk and workspace", d.sh("box", "cat "+notes), "then\nthen\nthen\n")
	equal(d.t, "the server in its memory", visit(d.expose("box", 80).URL), "200 served")
}

func (c *conformance) archive(d *daemon) {
	files := filesOf(d.snapd("persist", "box", "-", "--compression", "none"))
	equal(d.t, "the archive has the file", files["dir/noise"] == string(c.noise), true)
	d.run(tarOf(map[string]string{"given": string(c.noise)}), "snapd", "hydrate", "box", "-")
	equal(d.t, "names", d.sh("box", "cmp given /root/noise; ls"), "given\n")
}

func (c *conformance) restart(d *daemon) {
	boot := d.sh("box", "echo last > last; cat /proc/sys/kernel/random/boot_id")
	d.snapd("stop", "box")
	c.nothingRemains(d)
	d.snapd("start", "box")
	if d.sh("box", "cmp given /root/noise; grep -q last last; cat /proc/sys/kernel/random/boot_id") == boot {
		d.t.Error("the VM did not boot again")
	}
}

func (c *conformance) crash(d *daemon) {
	monitor := c.monitor(d)
	process := must(os.FindProcess(must(strconv.Atoi(filepath.Base(monitor)))))
	d.crashHost()
	_ = process.Kill() // a jailed one is not found by its directory
	testenv.Eventually(d.t, "the monitor has died", func() bool {
		status, err := os.ReadFile(monitor + "/status")
		return err != nil || strings.Contains(string(status), "State:\tZ")
	})
}

func (c *conformance) remove(d *daemon) {
	d = d.serve(c.flags...)
	equal(d.t, "state", d.state("box"), client.Lost)
	d.snapd("rm", "--force", "box") // a bridge's disk could be ahead of its workspace
	c.nothingRemains(d)
	equal(d.t, "the workspace's file", filesOf(d.snapd("persist", "--workspace", "work", "-", "--compression", "none"))["last"], "last\n")
}

// childrenOf returns the processes that a daemon has started, apart from its holder.
func childrenOf(parent int) (pids []int) {
	for _, path := range must(filepath.Glob("/proc/[0-9]*/status")) {
		status, _ := os.ReadFile(path) // the process may have ended
		if bytes.Contains(status, fmt.Appendf(nil, "\nPPid:\t%d\n", parent)) && !isHolder(filepath.Dir(path)) {
			pids = append(pids, must(strconv.Atoi(strings.Split(path, "/")[2])))
		}
	}
	return pids
}

func isHolder(procDir string) bool {
	line, _ := os.ReadFile(procDir + "/cmdline") // the process may have ended
	return bytes.HasPrefix(line, []byte("snapd-holder\x00"))
}

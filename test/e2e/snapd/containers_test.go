package snapd_test

import (
	"fmt"
	"net"
	"strings"
	"sync/atomic"
	"testing"

	v1 "github.com/google/go-containerregistry/pkg/v1"

	"wsfs/internal/testenv"
	"wsfs/internal/testenv/registry"
)

// twoServers are what a container tries to reach: files.test:allowed, and other.test:denied.
type twoServers struct {
	allowed, denied int
	reachedDenied   *atomic.Int32
}

func newTwoServers(t *testing.T) (s twoServers) {
	greet := func(c *net.TCPConn) { fmt.Fprintln(c, "reached") }
	s.allowed, _ = tcpServer(t, "127.0.0.1", greet)
	s.denied, s.reachedDenied = tcpServer(t, "127.0.0.1", greet)
	return s
}

// check runs a script by way of inside, which is the start of a command.
func (s twoServers) check(d *daemon, inside string) {
	d.t.Helper()
	script := fmt.Sprintf(`nc files.test %d </dev/null; nc files.test %d </dev/null || echo refused; nc other.test %[2]d </dev/null || echo unknown`,
		s.allowed, s.denied)
	equal(d.t, "what a container reaches", d.sh("box", inside+" sh -c '"+script+"'"), "reached\nrefused\nunknown\n")
	equal(d.t, "connections to the other server", s.reachedDenied.Load(), 0)
}

func TestWhatContainersNeed(t *testing.T) {
	t.Parallel()
	servers := newTwoServers(t)
	d := newDaemon(t, testenv.Dir(t), "--config", newPolicy(t, loopbackOnly).path("config.yaml"))
	d.create("box", "--egress", fmt.Sprint("files.test:", servers.allowed))

	// The kernel asks for the bridge, the veth pair and what they depend on.
	d.sh("box", `mkdir /sys/fs/cgroup/engine
		sh -c 'echo $$ >/sys/fs/cgroup/engine/cgroup.procs; exec unshare -n sh -c "echo \$\$ >/tmp/pid; exec sleep 1d"' >/dev/null 2>&1 &
		until [ -s /tmp/pid ]; do sleep 0.1; done
		ip link add br0 type bridge; ip addr add 10.9.0.1/24 dev br0; ip link set br0 up
		ip link add type veth; ip link set veth0 master br0; ip link set veth0 up; ip link set veth1 netns $(cat /tmp/pid)
		nsenter -n -t $(cat /tmp/pid) sh -ec 'ip addr add 10.9.0.2/24 dev veth1; ip link set veth1 up; ip route add default via 10.9.0.1'
		echo 1 >/proc/sys/net/ipv4/ip_forward`)
	servers.check(d, "nsenter -n -t $(cat /tmp/pid)")
	equal(t, "an engine's cgroup is among the jobs'", d.sh("box", "cat /proc/$(cat /tmp/pid)/cgroup /proc/1/cgroup"), "0::/engine\n0::/..\n")

	const layers = "/var/lib/docker /var/lib/containerd /var/lib/containers/storage"
	d.sh("box", `for d in `+layers+`; do cd $d; mkdir l u w m; mount -t overlay o -o lowerdir=l,upperdir=u,workdir=w m; echo kept >m/file; done`)
	contains(t, d.sh("box", "modprobe dummy; cat /proc/modules /proc/mounts"), "dummy ", " /dev/mqueue ")
	if !testenv.IsLong() {
		return
	}

	// This leaves a disk like those of the last release, with an engine's files in the root itself.
	d.sh("box", "cd /var/lib; umount containerd/m; rm -r containerd/*; umount containerd; echo older >containerd/file")
	d.snapd("stop", "box")
	d.snapd("start", "box")
	equal(t, "after a boot", d.sh("box", "cd /var/lib; cat docker/u/file containers/storage/u/file containerd/file"), "kept\nkept\nolder\n")
	contains(t, d.sh("box", "truncate -s 1M /tmp/disk; losetup -f /tmp/disk; losetup -a"), "/tmp/disk")
}

func TestContainerEngines(t *testing.T) {
	testenv.Long(t)
	for _, e := range []struct{ program, debian, start, driver, pull string }{
		{"podman", "podman", "", "{{.Store.GraphDriverName}}", "--tls-verify=false"},
		{"docker", "docker.io", "dockerd --insecure-registry $registry", "{{.Driver}}", ""},
	} {
		t.Run(e.program, func(t *testing.T) {
			images, servers := registry.Start(nil), newTwoServers(t)
			t.Cleanup(images.Close)
			must(images.Push("busybox:test", must(registry.Image(v1.Config{Env: []string{"PATH=/usr/bin"}}, must(registry.Busybox())))))
			from := strings.Replace(images.Host(), "127.0.0.1", "files.test", 1)
			config := newPolicy(t, loopbackOnly).path("config.yaml")
			env := testenv.Dir(t)
			d := newDaemon(t, env, "--config", config)
			d.snapd("create", "box", "--image", registry.Debian(t, e.debian, "kmod"), "--memory", "768", "--env", "registry="+from,
				"--egress", fmt.Sprintf("%s,files.test:%d", from, servers.allowed))
			contains(t, d.sh("box", "modprobe br-netfilter; modprobe net-pf-16-proto-12; modprobe ext4; lsmod"), "br_netfilter", "bridge", "nfnetlink")
			if e.start != "" {
				// The socket is there long before the engine answers.
				d.detach("box", e.start+" >/tmp/engine.log 2>&1 || touch /tmp/failed")
				d.await("box", "[ -e /tmp/failed ] || { [ -S /run/docker.sock ] && docker version >/dev/null 2>&1; }")
				equal(t, "the log of an engine that gave up", d.sh("box", "[ ! -e /tmp/failed ] || tail /tmp/engine.log"), "")
			}
			contains(t, d.sh("box", e.program+" info --format '"+e.driver+"'"), "overlay")
			d.sh("box", e.program+" pull -q "+e.pull+" $registry/busybox:test")
			d.sh("box", e.program+` run -d --name web -p 8080:80 $registry/busybox:test sh -c '
				mkdir /www; httpd -h /www; while echo $((++n)) >/count; do mv /count /www; sleep 0.2; done'`)
			count := func() (n int) {
				testenv.Eventually(t, "the published port to answer", func() bool {
					web := d.expose("box", 8080)
					_, err := fmt.Sscanf(visit("http://"+addressOf(web)+"/count?"+web.Query), "200 %d", &n)
					return err == nil
				})
				return n
			}
			before := count()
			servers.check(d, e.program+" exec web")
			d.snapd("pause", "box")

			d = newDaemon(t, env, "--config", config)
			d.snapd("resume", "box")
			resumed := count()
			testenv.Eventually(t, "the container to count on", func() bool { return count() > resumed })
			equal(t, "the container has kept its count", resumed >= before, true)
			servers.check(d, e.program+" exec web")
			contains(t, d.sh("box", "modprobe vxlan; lsmod"), "vxlan") // this host has to fetch it
			d.snapd("stop", "box")
		})
	}
}

package snapd_test

import (
	"os"
	"path/filepath"
	"strings"
	"testing"

	"wsfs/client"
	"wsfs/internal/testenv"
)

const dockerfile = `FROM busybox:host
ARG WHO=app
RUN <<EOF
echo "$WHO:x:1000:100::/:/bin/sh" >> /etc/passwd
mkdir /real /run/app; : > /run/app/pid; ln -s real /linked
sleep 999 &
echo prepared
EOF
COPY --chown=$WHO --chmod=750 run.sh /workspace/bin/
COPY run.sh /workspace/roots
COPY rootfs /
ENV GREETING=hello
USER $WHO
WORKDIR /srv/app
COPY note .
RUN ! pidof sleep && cp note made && touch /workspace/mine
EXPOSE 80
`

func TestBuild(t *testing.T) {
	t.Parallel()
	d, dir := newDaemon(t, testenv.MinIO(t)), t.TempDir()
	write := func(name, text string) {
		must(0, os.MkdirAll(filepath.Dir(filepath.Join(dir, name)), 0o755))
		must(0, os.WriteFile(filepath.Join(dir, name), []byte(text), 0o644))
	}
	write("Dockerfile", dockerfile)
	write("run.sh", "sleep 1; echo $$ > /dev/shm/pid; exec sleep 9999")
	write("rootfs/linked/file", "through the link\n")
	write("note", "one\n")
	build := func(reused int, flags ...string) outcome {
		t.Helper()
		got := d.try(nil, "snapd", append([]string{"build", "app", dir, "--memory", "256"}, flags...)...)
		if got.status != 0 || strings.Count(got.stderr, "(reused)") != reused {
			t.Fatalf("want %d steps reused: %+v", reused, got)
		}
		return got
	}

	d.plantTemplate()
	first := build(0, "--cold")
	contains(t, first.stderr, "line 17: EXPOSE is ignored", "line 3: RUN <<EOF\nprepared\n")
	equal(t, "output", first.stdout, "app is a cold checkpoint\n")
	contains(t, d.fails(1, "build", "app", dir), "--replace")
	note, reused := "one", 7
	if testenv.IsLong() { // package build checks on fake VMs which steps are reused
		equal(t, "cold", decode[client.Checkpoint](build(reused, "--replace", "--json").stdout).Cold, false)
		note, reused = "two", 5
		write("note", note+"\n")
	}
	last := build(reused, "--json", "--replace", "--start", "sh /workspace/bin/run.sh", "--ready", "test -s /dev/shm/pid")
	equal(t, "cold", decode[client.Checkpoint](last.stdout).Cold, false)
	d.snapd("create", "box", "--from", "app")
	equal(t, "in the sandbox", d.sh("box", `kill -0 $(cat /dev/shm/pid) && echo $GREETING $WHO $(id -u) $PWD; cat made /real/file
		stat -c '%n %u:%g %a' . note /workspace /workspace/* /workspace/bin/*`), `hello 1000 /srv/app
`+note+`
through the link
. 1000:100 755
note 0:0 644
/workspace 1000:100 755
/workspace/bin 1000:100 755
/workspace/mine 1000:100 644
/workspace/roots 0:0 644
/workspace/bin/run.sh 1000:100 750
`)
	equal(t, "what the steps left in /run", d.sh("box", "find /run"), "/run\n/run/app\n")
	equal(t, "sandboxes", len(must(d.api.Sandboxes(t.Context()))), 1)
}

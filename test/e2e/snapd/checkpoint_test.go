package snapd_test

import (
	"slices"
	"strings"
	"testing"

	"wsfs/client"
	"wsfs/internal/testenv"
)

// tally counts in a shell's memory, by one each time that askTally runs. That prints the number, and
// the notes in the workspace and on the root disk.
const (
	tally    = `cd /dev/shm; mkfifo answer ask; i=0; while :; do read -r _ < ask || :; i=$((i+1)); echo $i > answer; done`
	askTally = `: > /dev/shm/ask; echo $(cat /dev/shm/answer note /root/note)`
)

func TestCheckpointsThroughTheCommands(t *testing.T) {
	t.Parallel()
	d := newDaemon(t, testenv.MinIO(t))
	offers := func(line string) string {
		return strings.TrimSuffix(d.snapd(append([]string{"__complete"}, strings.Split(line, " ")...)...), ":4\n")
	}
	d.create("box", "--workspace", "work", "--env", "KEY=hunter2")
	d.detach("box", tally)
	d.sh("box", "echo old | tee note > /root/note; until [ -p /dev/shm/ask ]; do sleep 0.1; done\n"+site)
	port := d.expose("box", 81)
	echoes := upgrade(t, port)
	equal(t, "before the checkpoint", d.sh("box", askTally), "1 old old\n")

	equal(t, "output", d.snapd("checkpoint", "create", "box", "ready", "--label", "stage=one"), "ready is a warm checkpoint of box\n")
	equal(t, "the connection is still open", echoes(), true)
	d.sh("box", "echo new | tee note > /root/note")
	d.wsfs("snapshot", "work", "later")
	equal(t, "after the checkpoint", d.sh("box", askTally), "2 new new\n")
	contains(t, strings.Join(strings.Fields(d.snapd("checkpoint", "list")), " "), "ready user warm box", "template warm busybox:host")
	equal(t, "completion of a new checkpoint", offers("checkpoint create "), "box\trunning\n")
	equal(t, "completion of --from", offers("run --from "), "ready\tuser, warm\n")
	equal(t, "completion of rollback", offers("rollback box "), "ready\tuser, warm\n")
	contains(t, offers("checkpoint rm ready "), "\ttemplate, warm\n")

	contains(t, d.fails(2, "create", "warm", "--from", "ready"), "--env KEY", "--cold")
	d.snapd("create", "warm", "--from", "ready", "--env", "KEY=hunter2")
	equal(t, "in a warm start", d.sh("warm", askTally), "2 old old\n")
	if testenv.IsLong() { // TestBuild boots from a checkpoint too
		d.snapd("create", "cold", "--from", "ready", "--cold")
		equal(t, "in a cold start", d.sh("cold", "echo $KEY $(ls /dev/shm; cat note /root/note)"), "old old\n")
		d.snapd("rm", "cold")
	}

	said := d.snapd("rollback", "box", "ready")
	equal(t, "after the rollback", d.sh("box", askTally), "2 old old\n")
	equal(t, "the port answers at its address", upgrade(t, port)(), true)
	equal(t, "the workspace's history", d.wsfs("cat", "work@later", "note"), "new\n")
	all := decode[[]client.Checkpoint](d.snapd("checkpoint", "list", "--sandbox", "box", "--json"))
	kept := all[slices.IndexFunc(all, func(c client.Checkpoint) bool { return c.Kind == client.KindReplaced })].Name
	contains(t, said, "box is running\nnotice: ", kept)

	d.snapd("fork", "box", "copy", "--env", "MORE=1")
	equal(t, "in the fork", d.sh("copy", askTally)+d.sh("copy", "echo $KEY $MORE"), "3 old old\nhunter2 1\n")
	d.snapd("rm", "copy", "box")
	equal(t, "in the kept checkpoint", d.snapd("run", "--from", kept, "--env", "KEY=hunter2", "-c", askTally), "3 new new\n")

	d.snapd("checkpoint", "rm", "ready", kept)
	contains(t, d.fails(1, "checkpoint", "show", "ready"), "no checkpoint ready")
	equal(t, "without its source and its checkpoint", d.sh("warm", askTally), "3 old old\n")
	d.snapd("rm", "warm")
	d.nothingRemains()
}

package bucketfs

import (
	"net/http"
	"syscall"
	"testing"

	"wsfs/internal/guest/proto"
)

func (w writer) closeKilled() {
	w.t.Helper()
	w.must(opFlush, w.node, words(w.handle, 0, proto.FlushKilled, 0, 0, 0))
}

func (w writer) release() { w.must(opRelease, w.node, words(w.handle, 0, 0, 0, 0, 0)) }

func TestKilledWriters(t *testing.T) {
	m := newMortal(t)
	for _, name := range []string{"half", "inherited", "retried", "truncated"} {
		m.put(name, "good")
	}
	for _, w := range []writer{m.overwrite("half").write(0, "ha"), m.overwrite("truncated")} {
		m.dieOnce(beforeReply)
		w.closeKilled()
		w.release()
	}
	parent := m.overwrite("inherited").write(0, "whole")
	parent.closeKilled() // by its child
	expect(t, "the parent's close", parent.close(), 0)

	// The next try opens the file before the partial copy is stored.
	first := m.overwrite("retried").write(0, "fi")
	first.closeKilled()
	check(t, m.tryUpdate(func() error { m.handles.close(uint64(first.handle)); return nil }))
	m.refused(syscall.ESTALE, "opening the killed writer's node", opOpen, first.node, words(syscall.O_WRONLY|syscall.O_TRUNC, 0))
	expect(t, "the next try's close", m.overwrite("retried").write(0, "second").close(), 0)
	expect(t, "the bucket", m.objects(), "half=good half.partial=ha inherited=whole retried=second retried.partial=fi truncated=good")
}

func TestFailureOutlivesItsServer(t *testing.T) {
	m := newMortal(t)
	w := m.begin("contested").write(0, "ours")
	reader := order.Uint32(m.must(opOpen, w.node, words(syscall.O_RDONLY, 0)))
	m.put("contested", "theirs")
	m.dieOnce(beforeReply)
	m.refused(syscall.ESTALE, "a reader's fsync that meets a conflict", opFsync, w.node, words(reader, 0, 0, 0))
	m.must(opFlush, w.node, words(reader, 0, 0, 0, 0, 0))

	m.put("from", "data")
	m.find(1, "from")
	m.intercept = func(r *http.Request) {
		if r.Method == http.MethodDelete {
			r.Header.Del("Authorization")
		}
	}
	m.dieOnce(beforeReply)
	m.refused(syscall.EIO, "a rename that cannot remove its source", opRename, 1, words(1, 0), text("from"), text("to"))
	expect(t, "deaths", m.deaths[beforeReply], 2)
}

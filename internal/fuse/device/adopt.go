package device

import (
	"encoding/json"
	"errors"
	"fmt"
	"io"
	"math"
	"os"

	"golang.org/x/sys/unix"

	"wsfs/internal/base/fusemsg"
	"wsfs/internal/fuse/keeper"
)

// handoverNote is what a server leaves for its successor, beside the open files. It needs
// no version, since a keeper only ever starts its own program.
type handoverNote struct {
	Dir, Number string
	MaxMessage  int
	State       json.RawMessage
}

// HandOver gives the keeper what a successor needs to Adopt the mount on dir, should this
// process die before Close. Call it before Serve. state and files are the caller's own, and
// are passed on as they are. Large requests wait in a file in stateDir.
func (d *Device) HandOver(handover *keeper.Handover, dir, stateDir string, maxMessage int, state any, files ...*os.File) error {
	note, err := MemoryFile("wsfs-handover")
	if err != nil {
		return err
	}
	defer note.Close()
	text, err := json.Marshal(state)
	if err == nil {
		err = json.NewEncoder(note).Encode(handoverNote{dir, d.number, maxMessage, text})
	}
	if err == nil {
		d.inbox, err = newInbox(maxMessage, stateDir)
	}
	if err == nil {
		d.mu.Lock()
		d.handover = handover
		d.mu.Unlock()
		fds := []int{d.fd}
		for _, file := range append([]*os.File{note, d.inbox.shared, d.inbox.large, d.namespace}, files...) {
			fds = append(fds, int(file.Fd()))
		}
		err = handover.Put(fds...)
	}
	if err != nil {
		return fmt.Errorf("hand the mount to its keeper: %w", err)
	}
	return nil
}

// Adopt returns what a dead server gave to HandOver. Nothing may touch dir until Serve is
// called, which starts with the requests that the dead server left unanswered. A process
// that cannot get that far must exit, which leaves the mount to the next successor.
func Adopt(handover *keeper.Handover, state any, files ...**os.File) (d *Device, dir string, err error) {
	const ownFiles = 5
	fds, err := handover.Copy()
	if err != nil {
		return nil, "", err
	}
	if len(fds) != ownFiles+len(files) {
		return nil, "", errors.New("the files of the server that died did not all arrive")
	}
	open := func(i int) *os.File { return os.NewFile(uintptr(fds[i]), "handover") }
	note, namespace := open(1), open(4)
	defer note.Close()
	defer namespace.Close() // the new Device opens its own
	var left handoverNote
	if err = json.NewDecoder(io.NewSectionReader(note, 0, math.MaxInt64)).Decode(&left); err == nil {
		err = json.Unmarshal(left.State, state)
	}
	if err == nil {
		d, err = newDevice(fds[0], left.Number)
	}
	if err == nil {
		d.handover = handover
		d.inbox, err = openInbox(open(2), open(3), left.MaxMessage)
	}
	for i, file := range files {
		*file = open(ownFiles + i)
	}
	return d, left.Dir, err
}

// serveInherited serves the requests that a dead server read and did not answer.
func (d *Device) serveInherited(handle Handler, reply func([]byte)) {
	for _, id := range d.inbox.takeOver(d.pending) {
		if request := d.inbox.request(id); request != nil {
			handle(request, reply)
		} else {
			reply(fusemsg.AppendReply(nil, id, unix.EIO))
		}
	}
}

// pending asks the kernel whether it still waits for the reply to a request. It does so by
// answering EAGAIN to the request's INTERRUPT, whose ID is one more. If the request was
// interrupted, the kernel sends the INTERRUPT again. If it was not, the write fails with
// EINVAL. For a request that is gone, it fails with ENOENT.
func (d *Device) pending(id uint64) bool {
	_, err := unix.Write(d.fd, fusemsg.AppendReply(nil, id|1, unix.EAGAIN))
	return err == nil || errors.Is(err, unix.EINVAL)
}

package device

import (
	"encoding/json"
	"errors"
	"fmt"
	"io"
	"math"
	"os"

	"golang.org/x/sys/unix"

	"wsfs/internal/fuse/keeper"
)

// deposit is what a server leaves in its keeper's Safe beside the files. It needs
// no version, since a keeper only ever starts its own program.
type deposit struct {
	Dir, Number string
	MaxMessage  int
	State       json.RawMessage
}

// Deposit lets a successor go on with the mount on dir, by Reclaim, should this
// process die before Close. It comes before Serve. The state and the file are the
// server's own, and stateDir takes large requests while they wait.
func (d *Device) Deposit(safe *keeper.Safe, dir, stateDir string, maxMessage int, state any, file *os.File) error {
	note, err := MemoryFile("wsfs-deposit")
	if err != nil {
		return err
	}
	defer note.Close()
	text, err := json.Marshal(state)
	if err == nil {
		err = json.NewEncoder(note).Encode(deposit{dir, d.number, maxMessage, text})
	}
	if err == nil {
		d.inbox, err = newInbox(maxMessage, stateDir)
	}
	if err == nil {
		d.mu.Lock()
		d.safe = safe
		d.mu.Unlock()
		err = safe.Put(d.fd, int(note.Fd()), int(d.inbox.shared.Fd()), int(d.inbox.large.Fd()), int(file.Fd()), int(d.namespace.Fd()))
	}
	if err != nil {
		return fmt.Errorf("hand the mount to its keeper: %w", err)
	}
	return nil
}

// Reclaim returns what a dead server gave to Deposit. Nothing may touch dir until
// Serve is called, which starts with the requests that the dead one left. A
// process that cannot get that far just ends, and so leaves the mount to the next.
func Reclaim(safe *keeper.Safe, state any) (d *Device, dir string, file *os.File, err error) {
	fds, err := safe.Copy()
	if err != nil {
		return nil, "", nil, err
	} else if len(fds) != 6 {
		return nil, "", nil, errors.New("the files of the server that died did not all arrive")
	}
	open := func(i int) *os.File { return os.NewFile(uintptr(fds[i]), "deposit") }
	note, namespace := open(1), open(5)
	defer note.Close()
	defer namespace.Close() // the new Device opens its own
	var left deposit
	if err = json.NewDecoder(io.NewSectionReader(note, 0, math.MaxInt64)).Decode(&left); err == nil {
		err = json.Unmarshal(left.State, state)
	}
	if err == nil {
		d, err = newDevice(fds[0], left.Number)
	}
	if err == nil {
		d.safe = safe
		d.inbox, err = openInbox(open(2), open(3), left.MaxMessage)
	}
	return d, left.Dir, open(4), err
}

// redo handles what the kernel is waiting for from a dead server.
func (d *Device) redo(handle func(request []byte, reply func([]byte)), reply func([]byte)) {
	for _, id := range d.inbox.takeOver(d.pending) {
		if request := d.inbox.request(id); request != nil {
			handle(request, reply)
		} else {
			reply(bareReply(id, unix.EIO))
		}
	}
}

// pending asks the kernel whether it waits for the reply to a request, by answering
// EAGAIN to the request's interruption, whose ID is one more. If a dead server was
// told of one, that has it sent again; if there was none, it gives EINVAL.
func (d *Device) pending(id uint64) bool {
	_, err := unix.Write(d.fd, bareReply(id|1, unix.EAGAIN))
	return err == nil || errors.Is(err, unix.EINVAL)
}

func bareReply(id uint64, status unix.Errno) []byte {
	return order.AppendUint64(order.AppendUint32(order.AppendUint32(nil, outHeaderSize), -uint32(status)), id)
}

package bucketfs

import (
	"bufio"
	"encoding/json"
	"os"
	"path/filepath"
	"slices"

	"wsfs/internal/fuse/ledger"
)

// The recovery log is a file of JSON lines: a logHeader, and then steps. A last line
// without a newline was cut short by a crash, and does not count. Nothing is synced,
// because a restart of the host ends the kernel's connection too.
const (
	logFormat  = 2
	logName    = "trail"
	ledgerName = "ledger"

	// The log is rewritten once it has grown by its first size, plus logSlack, plus
	// logPerNode for each node. The last term lets a long listing pass without a rewrite.
	logSlack     = 4 << 20
	logPerNode   = 400
	nodesPerStep = 256 // in a rewritten log
)

type logHeader struct {
	Format int    `json:"format"`
	URL    string `json:"url"`
}

// step is what one call of state.update changed. Each node, handle and intent in it
// replaces what earlier steps said of that one.
type step struct {
	Number   uint64        `json:"number"`
	LastID   uint64        `json:"last_id"`
	Nodes    []savedNode   `json:"nodes,omitempty"`
	Handles  []savedHandle `json:"handles,omitempty"`
	Gone     []uint64      `json:"gone,omitempty"` // nodes and handles
	Intents  []*intent     `json:"intents,omitempty"`
	Ended    []uint64      `json:"ended,omitempty"` // intents, by request
	Problems problemList   `json:"problems,omitzero"`
	Copies   []Kept        `json:"copies,omitempty"` // added to those of earlier steps
}

// recoveryLog is what a mount leaves for a successor. Code that changes the record of a
// node or its spool file calls nodeChanged, and for a handle calls handleChanged. At the
// end of state.update, those are written as one step.
type recoveryLog struct {
	dir             string
	file            *os.File // nil if there is to be no successor
	size, firstSize int64    // now, and when it was last rewritten
	number          uint64   // of the last step

	ledger     *ledger.Ledger // the dispatcher's state, in a file beside the log
	ledgerFile *os.File

	// What the current update has changed.
	changed bool
	nodes   []*node
	handles []uint64
	next    step // without its nodes and handles
}

// noteChange makes a step due. It reports false if there is no log to write one to.
func (l *recoveryLog) noteChange() bool {
	l.changed = l.file != nil
	return l.changed
}

func (l *recoveryLog) nodeChanged(n *node) {
	if !n.inNextStep && l.noteChange() {
		n.inNextStep = true
		l.nodes = append(l.nodes, n)
	}
}

func (l *recoveryLog) handleChanged(h *handle) {
	if l.noteChange() {
		l.handles = append(l.handles, h.id)
	}
}

// takeStep returns the pending changes as a numbered step, and starts the next.
func (l *recoveryLog) takeStep(nodes *nodeTable, handles *handleTable) *step {
	s := l.next
	l.number++
	s.Number, s.LastID = l.number, nodes.lastID
	for _, n := range l.nodes {
		n.inNextStep = false
		if nodes.byID[n.ID] == n {
			s.Nodes = append(s.Nodes, n.saved())
		} else {
			s.Gone = append(s.Gone, n.ID)
		}
	}
	for _, id := range slices.Compact(l.handles) {
		if h := handles.byID[id]; h != nil {
			s.Handles = append(s.Handles, h.saved())
		} else {
			s.Gone = append(s.Gone, id)
		}
	}
	l.changed, l.nodes, l.handles, l.next = false, nil, nil, step{}
	return &s
}

// tooLong reports whether the log should be rewritten instead of extended.
func (l *recoveryLog) tooLong(nodeCount int) bool {
	return l.size > 2*l.firstSize+logSlack+logPerNode*int64(nodeCount)
}

func (l *recoveryLog) append(s *step) error { return json.NewEncoder(l).Encode(s) }

// Write appends to the file, and counts the bytes.
func (l *recoveryLog) Write(b []byte) (int, error) {
	l.size += int64(len(b))
	return l.file.Write(b)
}

// rewrite atomically replaces the log with the steps that allSteps gives.
func (l *recoveryLog) rewrite(url string, lastID uint64, allSteps func(add func(step))) error {
	path := filepath.Join(l.dir, logName)
	file, err := os.OpenFile(path+".new", os.O_WRONLY|os.O_CREATE|os.O_TRUNC, 0o600)
	if err != nil {
		return err
	}
	l.closeFile()
	l.file, l.size = file, 0
	buffer := bufio.NewWriterSize(l, 64<<10)
	lines := json.NewEncoder(buffer)
	err = lines.Encode(logHeader{logFormat, url})
	allSteps(func(s step) {
		s.Number, s.LastID = l.number, lastID
		if err == nil {
			err = lines.Encode(&s)
		}
	})
	if err == nil {
		err = buffer.Flush()
	}
	if err != nil {
		return err
	}
	l.firstSize = l.size
	return os.Rename(file.Name(), path)
}

// remove deletes the log and the ledger's file, so that there can be no successor.
func (l *recoveryLog) remove() {
	l.closeFile()
	if l.dir == "" {
		return
	}
	for _, name := range []string{logName, logName + ".new", ledgerName} {
		// A successor needs both files, so removing either is enough.
		_ = os.Remove(filepath.Join(l.dir, name))
	}
}

// createLedger removes any earlier log, and makes an empty ledger. If it fails, the ledger
// is only in memory, and there can be no successor.
func (l *recoveryLog) createLedger() (err error) {
	l.remove()
	if l.dir != "" {
		l.ledgerFile, err = os.OpenFile(filepath.Join(l.dir, ledgerName), os.O_RDWR|os.O_CREATE|os.O_EXCL, 0o600)
	}
	l.ledger = ledger.Create(l.ledgerFile)
	return err
}

// openLedger opens the ledger that an earlier process left.
func (l *recoveryLog) openLedger() (err error) {
	if l.ledgerFile, err = os.OpenFile(filepath.Join(l.dir, ledgerName), os.O_RDWR, 0); err != nil {
		return err
	}
	l.ledger, err = ledger.Open(l.ledgerFile)
	return err
}

func (l *recoveryLog) closeFile() {
	if l.file != nil {
		_ = l.file.Close() // each write was checked
	}
	l.file, l.changed = nil, false
}

// close leaves the files for a successor.
func (l *recoveryLog) close() {
	l.closeFile()
	if l.ledger != nil {
		l.ledger.Close()
	}
	if l.ledgerFile != nil {
		_ = l.ledgerFile.Close() // it was only mapped
	}
}

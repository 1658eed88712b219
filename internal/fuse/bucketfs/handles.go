package bucketfs

import "syscall"

const (
	maxHandles  = 65_536
	maxOpenDirs = 4096
)

// handleRecord is the part of a handle that Save and the recovery log record.
type handleRecord struct {
	Request  uint64   `json:"request,omitempty"` // that opened it
	Write    bool     `json:"write,omitempty"`
	Append   bool     `json:"append,omitempty"`
	Opener   uint32   `json:"opener,omitempty"`   // the process that opened it for writing, if that is known
	Diverted bool     `json:"diverted,omitempty"` // its writes go to a conflict copy or a partial copy
	Killed   bool     `json:"killed,omitempty"`   // the last process to close it was killed
	Orphaned bool     `json:"orphaned,omitempty"` // its opener was killed
	Listing  *listing `json:"listing,omitempty"`  // of a directory; nil once it is closed
}

// handle is an open file or directory.
type handle struct {
	handleRecord
	id      uint64
	node    *node
	stream  stream
	reading bool // a request is fetching a page of Listing
}

// handleTable has the open handles.
type handleTable struct {
	log   *recoveryLog
	nodes *nodeTable

	byID        map[uint64]*handle
	inherited   map[uint64]uint64 // the IDs of an earlier process's handles, by request
	openDirs    int
	listed      int  // entries in the listings of all open directories
	interrupted bool // Conn.Interrupt is in effect
}

func (t *handleTable) checkRoom(dir bool) error {
	if len(t.byID) >= maxHandles || dir && t.openDirs >= maxOpenDirs {
		return syscall.ENFILE
	}
	return nil
}

// open makes a handle, and returns its ID.
func (t *handleTable) open(n *node, r handleRecord) (uint64, error) {
	if t.nodes.byID[n.ID] != n {
		return 0, syscall.ESTALE // the kernel has forgotten it meanwhile
	}
	if err := t.checkRoom(n.Dir); err != nil {
		return 0, err
	}
	if r.Write {
		if err := t.nodes.checkWritable(n); err != nil {
			return 0, err
		}
	}
	id := t.nodes.newID()
	t.add(id, n, r)
	return id, nil
}

func (t *handleTable) add(id uint64, n *node, r handleRecord) {
	h := &handle{handleRecord: r, id: id, node: n}
	t.byID[id] = h
	t.log.handleChanged(h)
	n.handles++
	if r.Write {
		n.writers++
	}
	if r.Append {
		n.appenders++
	}
	if r.Listing != nil {
		t.openDirs++
		t.listed += len(r.Listing.Entries)
	}
}

// openedEarlier returns the handle that an earlier process made for a request, or nil. A
// second handle would never be released, and would keep its file from being uploaded.
func (t *handleTable) openedEarlier(request uint64) *handle { return t.byID[t.inherited[request]] }

func (t *handleTable) close(id uint64) {
	h := t.byID[id]
	delete(t.byID, id)
	t.log.handleChanged(h)
	h.node.handles--
	if h.Write {
		h.node.writers--
	}
	if h.Append {
		h.node.appenders--
	}
	// A program that is killed during its open never gets to close the file, so no close
	// says that it was killed.
	onlyTruncated := t.interrupted && h.Write && h.node.dirty() && !h.node.spool.Written
	if (h.Killed || onlyTruncated) && h.node.writers == 0 {
		t.markInterrupted(h.node)
	}
	if h.Listing != nil {
		t.openDirs--
		t.setListing(h, listing{})
		h.Listing = nil
	}
	t.nodes.freeUnused(h.node)
}

// closeAll is for a kernel that is gone.
func (t *handleTable) closeAll() {
	for id, h := range t.byID {
		// Data that no close has uploaded may be half a file. A handle without such data
		// may only have missed its RELEASE, which the kernel does not wait for.
		if n := h.node; h.Write && n.dirty() && n.spool.Written {
			t.markInterrupted(n)
		}
		t.close(id)
	}
}

// setListing replaces the page of an open directory.
func (t *handleTable) setListing(h *handle, l listing) {
	t.listed += len(l.Entries) - len(h.Listing.Entries)
	*h.Listing = l
	t.log.handleChanged(h)
}

// setKilled records whether a close is that of a killed process. Such a close uploads
// nothing, and the file becomes a partial copy at its release. A later close of the same
// handle by a living process undoes that, as when a parent outlives a child that had
// inherited the descriptor. Nothing undoes the death of the opener, which had more to write.
func (t *handleTable) setKilled(h *handle, killed bool, closer uint32) {
	if h.Write && !h.Orphaned && (h.Killed || killed) {
		h.Killed, h.Orphaned = killed, killed && closer != 0 && closer == h.Opener
		t.log.handleChanged(h)
	}
}

// interrupt marks every file that is open for writing as interrupted.
func (t *handleTable) interrupt() {
	t.interrupted = true
	for _, h := range t.byID {
		if h.Write {
			t.markInterrupted(h.node)
		}
	}
}

func (t *handleTable) markInterrupted(n *node) {
	n.Interrupted = true
	t.log.nodeChanged(n)
}

// markDiverted marks each handle of a file that has become a conflict copy or a partial
// copy.
func (t *handleTable) markDiverted(n *node) {
	for _, h := range t.byID {
		if h.node == n {
			h.Diverted = true
			t.log.handleChanged(h)
		}
	}
}

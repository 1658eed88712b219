package bucketfs

// The kinds of intent.
const (
	doMkdir    = "mkdir"
	doUnlink   = "unlink"
	doRmdir    = "rmdir"
	doRename   = "rename"
	doSymlink  = "symlink"
	doSetAttrs = "setattr"
)

// intent is a request that changes names or attributes in the bucket. It is in the recovery log for as
// long as it holds its path lock. A successor takes that lock again before it serves
// anything, so no request sees the half-made change, and then finishes the intent.
type intent struct {
	Request uint64       `json:"request"`
	Kind    string       `json:"kind"`
	Names   []savedPlace `json:"names"`            // of a rename, the source and the target
	Mode    uint32       `json:"mode,omitempty"`   // of a new directory, in format 1
	Attrs   attrChange   `json:"attrs,omitzero"`   // of a new directory or symlink, or to be set
	Target  []byte       `json:"target,omitempty"` // of a symlink
	Flags   uint32       `json:"flags,omitempty"`  // of a rename
	Token   string       `json:"token"`            // of each object that it writes
	// Plan is set before the rename of a directory copies anything.
	Plan *plan `json:"plan,omitempty"`
	// Copies has the ETags of all the new objects of a rename. It is set before the rename
	// removes anything.
	Copies []string `json:"copies,omitempty"`

	inherited bool // an earlier process may have done any part of it
}

// savedPlace is a place as the recovery log records it.
type savedPlace struct {
	Dir  uint64 `json:"dir"`
	Name string `json:"name"`
}

// intentTable has the intents that are under way.
type intentTable struct {
	log       *recoveryLog
	byRequest map[uint64]*intent
}

// record adds an intent, or logs its progress.
func (t *intentTable) record(in *intent) {
	t.byRequest[in.Request] = in
	if t.log.noteChange() {
		t.log.next.Intents = append(t.log.next.Intents, in)
	}
}

// end removes an intent. It may be repeated.
func (t *intentTable) end(in *intent) {
	if t.byRequest[in.Request] != in {
		return
	}
	delete(t.byRequest, in.Request)
	if t.log.noteChange() {
		t.log.next.Ended = append(t.log.next.Ended, in.Request)
	}
}

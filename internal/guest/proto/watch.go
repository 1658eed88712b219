package proto

import "time"

// A watch collects the changes in one directory of the guest. The released agent lacks these calls.
const (
	OpWatchOpen  Op = "watch.open"  // Watch; does nothing if one has that ID
	OpWatchRead  Op = "watch.read"  // WatchRead → WatchState, with a line of JSON for each Change as data
	OpWatchClose Op = "watch.close" // WatchRead
)

// The bounds of watches.
const (
	MaxWatches    = 32        // open at once
	WatchBuffer   = 2 << 20   // bytes of a watch's unread changes; past that, it fails
	WatchLifetime = time.Hour // after its last read
)

// The codes of an Error about a watch.
const (
	CodeNoWatch    = "no_watch"
	CodeWatchLimit = "watch_limit"
)

// Watch starts a watch, with root's rights.
type Watch struct {
	ID        string `json:"id"`
	Path      []byte `json:"path"` // as for FromHome
	User      string `json:"user,omitempty"`
	Recursive bool   `json:"recursive,omitempty"`
	Entries   bool   `json:"entries,omitempty"`  // each Change has one, if its file still exists
	Attached  bool   `json:"attached,omitempty"` // Thaw.Release closes it
}

// WatchRead takes some of the changes so far. If there are none, it waits up to MaxWait, or returns the
// error that has ended the watch. A call with the same Token as the previous one is a retry, and gets the same.
type WatchRead struct {
	ID      string        `json:"id"`
	Token   uint64        `json:"token,omitempty"`
	MaxWait time.Duration `json:"patience,omitempty"`
}

// WatchState answers a WatchRead.
type WatchState struct {
	More bool `json:"more,omitempty"` // further changes are waiting
}

// ChangeKind says what has happened to a file.
type ChangeKind string

// The kinds. A rename gives Renamed for the old name, and Created for the new.
const (
	Created  ChangeKind = "create"
	Written  ChangeKind = "write"
	Removed  ChangeKind = "remove"
	Renamed  ChangeKind = "rename"
	Modified ChangeKind = "chmod" // its mode, owner, times or extended attributes
)

// Change is one event of a watch.
type Change struct {
	Name  []byte     `json:"name"` // from the watched directory, which is itself "."
	Kind  ChangeKind `json:"kind"`
	Entry *Entry     `json:"entry,omitempty"`
}

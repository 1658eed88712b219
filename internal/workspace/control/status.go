package control

import (
	"context"
	"os"
	"time"

	"wsfs/internal/storage/objstore"
	"wsfs/internal/storage/volume"
	"wsfs/internal/workspace/vfs"
)

// Status describes a workspace and whoever holds it, or a bucket mount.
type Status struct {
	// Bucket is the URL of a bucket mount, which has no workspace, store or lease.
	// Its uncommitted changes are the files that are not uploaded yet.
	Bucket string `json:"bucket,omitempty"`
	// Problems lists a bucket mount's conflicts, failed uploads, and keys that cannot be paths.
	// For a workspace, it names the recovery workspaces that its holder made when it began.
	Problems []string `json:"problems,omitempty"`

	Workspace string `json:"workspace"` // with @SNAPSHOT for a mount of one
	Store     string `json:"store"`
	Namespace string `json:"namespace"`
	// Local is set if a process on this host answered. Otherwise the figures are
	// those of the last commit, and nothing is known of uncommitted changes.
	Local      bool   `json:"local"`
	PID        int    `json:"pid,omitempty"` // of that process
	Mountpoint string `json:"mountpoint,omitempty"`
	ReadOnly   bool   `json:"read_only,omitempty"`
	// CurrentAt is set for a mount that follows its workspace: it shows all that the store had then.
	CurrentAt time.Time `json:"current_at,omitzero"`
	// Removed is set if such a mount has stopped for good, because its workspace was removed.
	Removed bool `json:"removed,omitempty"`
	// Lost is set if another writer has taken over from this one.
	Lost               bool           `json:"lost,omitempty"`
	Holder             *volume.Holder `json:"holder,omitempty"`
	LeaseExpires       time.Time      `json:"lease_expires,omitzero"`
	Bytes              int64          `json:"bytes"`
	Inodes             int64          `json:"inodes"`
	UncommittedBytes   int64          `json:"uncommitted_bytes"`
	UncommittedChanges uint64         `json:"uncommitted_changes"`
	LastCommit         time.Time      `json:"last_commit,omitzero"`
	LastError          string         `json:"last_error,omitempty"`
	LastErrorAt        time.Time      `json:"last_error_at,omitzero"`
	// Requests counts what the local process has asked of the store.
	Requests objstore.Stats `json:"requests,omitzero"`
}

// Stat returns the Status of a workspace from its holder on this host, or else from the
// store. If a holder cannot be reached, LastError says why.
func Stat(ctx context.Context, s *volume.Store, name string) (Status, error) {
	h, unreached := findHolder(ctx, s, name)
	if h.server != nil {
		return h.server.Status(), nil
	}
	if h.client != nil {
		h.client.Close()
		return h.client.Status, nil
	}
	if err := s.Replay(ctx, name); err != nil {
		return Status{}, err
	}
	head, err := s.LiveHead(ctx, name)
	if err != nil {
		return Status{}, err
	}
	st := newStatus(s, name, head.Root.Usage)
	st.LastCommit = head.Committed
	if head.Lease != nil {
		st.Holder, st.LeaseExpires = &head.Lease.Holder, head.Lease.Expires
	}
	if unreached != nil {
		st.LastError, st.LastErrorAt = unreached.Error(), time.Now()
	}
	return st, nil
}

// Statuses returns the Status of every Server that listens in a state directory. If one
// does not answer, it returns the rest and an error.
func Statuses(ctx context.Context, stateDir string) (all []Status, err error) {
	err = dialEach(ctx, stateDir, "", func(c *Client) bool {
		all = append(all, c.Status)
		c.Close()
		return true
	})
	return all, err
}

// Status describes what the Server serves. It never waits for the store.
func (s *Server) Status() Status {
	st := s.status()
	st.Local, st.PID, st.Mountpoint = true, os.Getpid(), s.hooks.Mountpoint
	if s.hooks.Describe != nil {
		s.hooks.Describe(&st)
	}
	return st
}

func workspaceStatus(fs *vfs.FS, spec volume.Spec) Status {
	st := newStatus(fs.Store(), spec.String(), fs.Usage())
	st.Requests = fs.Store().Requests()
	if fs.Writer() == nil {
		st.ReadOnly = true
		return st
	}
	w := fs.Writer().Status()
	st.Holder, st.LeaseExpires, st.Lost, st.LastCommit = &w.Holder, w.LeaseExpires, w.Lost, w.LastCommit
	st.UncommittedBytes, st.UncommittedChanges = w.UncommittedBytes, w.UncommittedChanges
	for _, name := range fs.Writer().Recovered() {
		st.Problems = append(st.Problems, "another writer took the workspace over before this host had stored its last writes; they are in the workspace "+name)
	}
	if w.LastError != nil {
		st.LastError, st.LastErrorAt = w.LastError.Error(), w.LastErrorAt
	}
	return st
}

func newStatus(s *volume.Store, name string, usage volume.Usage) Status {
	return Status{Workspace: name, Store: s.Config().Store.URL, Namespace: s.Config().Namespace, Bytes: usage.Bytes, Inodes: usage.Inodes}
}

// Package transfer copies between a workspace and ordinary objects, where path equals
// key. It reads three lists in key order: the files, the objects, and the record of which
// were equal at the last transfer. So it never has the listings in memory.
package transfer

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"io/fs"
	"strings"
	"sync"
	"syscall"

	"wsfs/internal/storage/objstore"
	"wsfs/internal/storage/s3io"
	"wsfs/internal/storage/volume"
	"wsfs/internal/workspace/vfs"
	"wsfs/tarutil"
)

// Options has the fields of snapshot.TransferOptions.
type Options struct {
	Path                      string
	Delete, Force, DryRun     bool
	Endpoint, Profile, Region string
	Progress                  func(done, total int64)
}

// Result has the fields of snapshot.Transferred.
type Result struct {
	Copied, Removed, Newer, Overwritten, Conflicts, LeftOut, Changed tarutil.Report

	Unchanged int64
	Created   bool
	Kept      string
}

// Causes of failure, to be matched with errors.Is.
var (
	ErrConflict = errors.New("conflicts were left as they are")
	ErrStore    = fmt.Errorf("%w: the objects overlap the store", volume.ErrInvalid)
)

// maxNotes bounds the paths that each part of a Result names.
const maxNotes = 1000

func note(r *tarutil.Report, path string, bytes int64, reason string) {
	r.Count, r.Bytes = r.Count+1, r.Bytes+bytes
	if len(r.First) < maxNotes {
		r.First = append(r.First, tarutil.Note{Path: path, Reason: reason})
	}
}

// conflictError returns the error of a transfer that ran to its end: ErrConflict or nil.
func (r Result) conflictError() error {
	if r.Conflicts.Count == 0 {
		return nil
	}
	first := r.Conflicts.First[0]
	return fmt.Errorf("%w (%d); the first, %q, %s", ErrConflict, r.Conflicts.Count, first.Path, first.Reason)
}

// job is what both directions share.
type job struct {
	Options // with a clean Path, which is empty for the root
	store   *volume.Store
	url     string
	remote  objstore.Config // its URL names the objects
	objects *s3io.Prefix
	hidden  string // the relative key of the store, if that lies among the objects

	tree   *vfs.FS // nil if there is no workspace yet
	dir    uint64  // the inode at Path, or zero
	record *record
	result Result // only a step's finish function may touch it

	progress    sync.Mutex // guards done and total
	done, total int64
}

// newJob checks the arguments. mayContainStore allows the store to lie beneath the
// prefix. That is safe only for a job that writes no objects, and deletes no file for
// lack of an object.
func newJob(ctx context.Context, s *volume.Store, url string, opts Options, mayContainStore bool) (j *job, err error) {
	own := s.Config().Store
	j = &job{Options: opts, store: s, url: url, remote: own.Beside(url, opts.Endpoint, opts.Profile)}
	if j.Path, err = cleanPath(opts.Path); err != nil {
		return nil, err
	}
	j.remote.Region = cmp.Or(opts.Region, j.remote.Region)
	if j.objects, err = s3io.OpenPrefix(j.remote, s3io.NotesIn(s.Config().StateDir, s)); err != nil {
		return nil, err
	}
	j.record = newRecord(s, j.Path, j.remote)
	hidden, containsStore := s3io.StoreBeneath(url, own)
	inStore := s3io.InsideStore(url, own)
	if !inStore && !containsStore {
		return j, nil
	}
	switch same, err := j.reachesStore(ctx); {
	case err != nil || !same:
		return j, err
	case inStore:
		return nil, fmt.Errorf("%w: %q lies inside it; choose a prefix outside %s", ErrStore, url, own.URL)
	case !mayContainStore:
		return nil, fmt.Errorf("%w: %q contains it; choose a prefix beside %s", ErrStore, url, own.URL)
	}
	j.hidden = hidden
	return j, nil
}

// reachesStore reports whether the objects' server has a store at the store's
// URL, as it does if its endpoint is only another name for the same server.
func (j *job) reachesStore(ctx context.Context) (bool, error) {
	own, there := j.store.Config().Store, j.remote
	there.URL = own.URL
	if there.ID() == own.ID() {
		return true, nil
	}
	marker, _, err := s3io.Open(ctx, strings.TrimRight(own.URL, "/")+"/"+objstore.MarkerKey, there)
	if errors.Is(err, fs.ErrNotExist) {
		return false, nil
	} else if err != nil {
		return false, fmt.Errorf("find out whether %s is the store's server: %w", j.url, err)
	}
	return true, marker.Close()
}

func cleanPath(path string) (string, error) {
	var names []string
	for name := range strings.SplitSeq(path, "/") {
		if name == "" || name == "." {
			continue
		}
		if why := whyNoPath(name); why != "" {
			return "", fmt.Errorf("%w: the path %.300q %s; name a directory from the workspace's root", volume.ErrInvalid, path, why)
		}
		names = append(names, name)
	}
	path = strings.Join(names, "/")
	if len(path) > vfs.MaxTarget {
		return "", fmt.Errorf("%w: the path has more than %d bytes", volume.ErrInvalid, vfs.MaxTarget)
	}
	return path, nil
}

// open sets the job's tree to r, and loads the record.
func (j *job) open(ctx context.Context, r *volume.Reader) error {
	j.tree = vfs.New(r)
	dir, err := j.tree.Resolve(ctx, j.Path)
	if errors.Is(err, syscall.ENOTDIR) || err == nil && !dir.IsDir() {
		return fmt.Errorf("%w: %q is not a directory in the workspace, and symbolic links are not followed", volume.ErrInvalid, j.Path)
	}
	if err != nil && !errors.Is(err, syscall.ENOENT) {
		return err
	}
	j.dir = dir.Ino
	return j.record.load(ctx, r.Point().Workspace)
}

// path returns the path in the workspace of a key.
func (j *job) path(key string) string { return strings.Trim(j.Path+"/"+key, "/") }

// at returns what the tree has at a key's path, which is the zero Inode for
// nothing. It is obstructed if that path leads through anything but directories.
func (j *job) at(ctx context.Context, key string) (n vfs.Inode, obstructed bool, err error) {
	if j.dir == 0 {
		return n, false, nil
	}
	n, err = j.tree.Resolve(ctx, j.path(key))
	obstructed = errors.Is(err, syscall.ENOTDIR)
	if obstructed || errors.Is(err, syscall.ENOENT) {
		return vfs.Inode{}, obstructed, nil
	}
	return n, false, err
}

// advance tells Progress of bytes that were copied, and of more to copy.
func (j *job) advance(done, total int64) {
	if j.Progress != nil {
		j.progress.Lock()
		defer j.progress.Unlock()
		j.done, j.total = j.done+done, j.total+total
		j.Progress(j.done, max(j.done, j.total))
	}
}

package e2b

import (
	"cmp"
	"errors"
	"io"
	"net/http"
	"os"
	"path"
	"strconv"
	"strings"
	"syscall"
	"time"
	"unicode/utf8"

	"wsfs/internal/base/errcode"
	"wsfs/internal/storage/volume"
	"wsfs/internal/workspace/control"
	"wsfs/internal/workspace/ops"
	"wsfs/internal/workspace/vfs"
)

const (
	// maxVolumeFile bounds an upload, which waits on the host's disk until it is complete.
	maxVolumeFile = 4 << 30
	// maxVolumePath is short enough for an archive to hold a path of any depth.
	maxVolumePath = 2048
	// maxVolumeListing bounds the bytes of a listing.
	maxVolumeListing = 32 << 20

	// A change waits this long for those that other daemons are making.
	volumePatience, volumeRetry = 30 * time.Second, 100 * time.Millisecond
)

// volumeOwner is E2B's usual user. A volume's owners are shown as a sandbox of that user sees them.
var volumeOwner = vfs.Owner{UID: 1000, GID: 1000}

var volumeContentRoutes = []route{
	contentRoute("GET", "file", "read-volume-file", small, readVolumeFile),
	contentRoute("PUT", "file", "write-volume-file", upload, writeVolumeFile),
	contentRoute("GET", "dir", "list-volume-dir", small, listVolumeDir),
	contentRoute("POST", "dir", "make-volume-dir", small, makeVolumeDir),
	contentRoute("GET", "path", "stat-volume-path", small, statVolumePath),
	contentRoute("PATCH", "path", "set-volume-path", small, setVolumePath),
	contentRoute("DELETE", "path", "remove-volume-path", small, removeVolumePath),
}

// volumeCall is a call about one path of a volume that no other daemon's sandbox holds.
type volumeCall struct {
	*call
	workspace, path string
}

func contentRoute(method, kind, action string, body bodyKind, serve func(volumeCall) error) route {
	return route{
		pattern: method + " /volumecontent/{volume}/" + kind, action: action, body: body,
		token: func(r *http.Request) (_, _, _ string) {
			return r.PathValue("volume"), forVolume, strings.TrimPrefix(r.Header.Get("Authorization"), "Bearer ")
		},
		serve: func(c *call) error {
			v, err := c.findVolume()
			if err != nil {
				return err
			}
			given := c.r.URL.Query().Get("path")
			if given == "" || len(given) > maxVolumePath || strings.Contains(given, "\x00") || !utf8.ValidString(given) {
				return errcode.Errorf(errcode.Invalid, "path has 1 to %d bytes of UTF-8, and no NUL", maxVolumePath)
			}
			c.entry.Target = given
			_, err = c.atHolder(func() error {
				if err := c.manager.LocateWorkspace(c.ctx, v.Name); err != nil {
					return err
				}
				return serve(volumeCall{c, v.Name, path.Join("/", given)})
			})
			return err
		},
	}
}

type volumeEntry struct {
	Name   string    `json:"name"`
	Type   string    `json:"type"`
	Path   string    `json:"path"`
	Size   uint64    `json:"size"`
	Mode   uint32    `json:"mode"`
	UID    uint32    `json:"uid"`
	GID    uint32    `json:"gid"`
	Atime  time.Time `json:"atime"`
	Mtime  time.Time `json:"mtime"`
	Ctime  time.Time `json:"ctime"`
	Target string    `json:"target,omitempty"`
}

var volumeEntryTypes = map[uint32]string{syscall.S_IFREG: "file", syscall.S_IFDIR: "directory", syscall.S_IFLNK: "symlink"}

func volumeEntryOf(name string, n vfs.Inode) volumeEntry {
	inRange := func(t vfs.Time) time.Time {
		t.Sec = min(max(t.Sec, time.Time{}.Unix()), never.Unix())
		return t.Time().UTC()
	}
	return volumeEntry{
		Name: path.Base(name), Type: cmp.Or(volumeEntryTypes[n.Type()], "unknown"), Path: name, Size: n.Size, Mode: n.Mode &^ syscall.S_IFMT,
		UID: n.UID, GID: n.GID, Atime: inRange(n.Atime), Mtime: inRange(n.Mtime), Ctime: inRange(n.Ctime), Target: n.Target,
	}
}

// read calls use with the file at the path. The tree has all that the volume's holder has written.
func (c volumeCall) read(use func(*vfs.FS, vfs.Inode) error) error {
	reader, err := control.Read(c.ctx, c.store, volume.Spec{Workspace: c.workspace})
	if err != nil {
		return err
	}
	defer reader.Close()
	tree := vfs.New(reader)
	owners, err := tree.MapOwner(c.ctx, volumeOwner)
	if err != nil {
		return err
	}
	tree = tree.Showing(owners)
	n, err := tree.Resolve(c.ctx, c.path)
	if err != nil {
		return ops.ExplainPath(c.path, err)
	}
	return use(tree, n)
}

func statVolumePath(c volumeCall) error {
	return c.read(func(_ *vfs.FS, n vfs.Inode) error { return c.send(http.StatusOK, volumeEntryOf(c.path, n)) })
}

func readVolumeFile(c volumeCall) error {
	return c.read(func(tree *vfs.FS, n vfs.Inode) error {
		if !n.IsRegular() {
			return errcode.Errorf(errcode.SpecialFile, "%.300q is not a regular file, and symbolic links are not followed", c.path)
		}
		c.w.Header().Set("Content-Type", binaryType)
		buf := make([]byte, min(n.Size, 1<<20))
		for offset := uint64(0); offset < n.Size; offset += uint64(len(buf)) {
			got, err := tree.Read(c.ctx, n.Ino, offset, buf)
			if err != nil {
				return err
			} else if offset == 0 {
				c.w.Header().Set("Content-Length", strconv.FormatUint(n.Size, 10))
				c.w.WriteHeader(http.StatusOK)
			}
			if _, err := c.w.Write(buf[:got]); err != nil {
				return err
			}
		}
		if !c.w.begun {
			c.w.WriteHeader(http.StatusOK)
		}
		return nil
	})
}

func listVolumeDir(c volumeCall) error {
	depth, err := strconv.ParseUint(cmp.Or(c.r.URL.Query().Get("depth"), "1"), 10, 31)
	if err != nil {
		return errcode.Errorf(errcode.Invalid, "depth is a number")
	}
	return c.read(func(tree *vfs.FS, n vfs.Inode) error {
		if !n.IsDir() {
			return errcode.Errorf(errcode.NotDirectory, "%.300q is not a directory", c.path)
		}
		const entryBytes = 256 // apart from its names
		entries, size := []volumeEntry{}, 0
		var list func(dir uint64, at string, depth uint64) error
		list = func(dir uint64, at string, depth uint64) error {
			return tree.Each(c.ctx, dir, func(child vfs.Listed) error {
				entry := volumeEntryOf(path.Join(at, child.Name), child.Inode)
				if size += entryBytes + len(entry.Name) + len(entry.Path) + len(entry.Target); size > maxVolumeListing {
					return errcode.Errorf(errcode.Invalid, "the listing would have over %d MiB; give a smaller depth or directory", maxVolumeListing>>20)
				}
				if entries = append(entries, entry); depth > 1 && child.Inode.IsDir() {
					return list(child.Inode.Ino, entry.Path, depth-1)
				}
				return nil
			})
		}
		if err := list(n.Ino, c.path, depth); err != nil {
			return err
		}
		return c.send(http.StatusOK, entries)
	})
}

// making reads the query of a call that makes a file or a directory.
func (c volumeCall) making(action vfs.PathAction) (change vfs.PathChange, err error) {
	query := c.r.URL.Query()
	change.Action = action
	for name, field := range map[string]**uint32{"uid": &change.UID, "gid": &change.GID, "mode": &change.Mode} {
		if query.Has(name) {
			n, err := strconv.ParseUint(query.Get(name), 10, 32)
			if err != nil {
				return change, errcode.Errorf(errcode.Invalid, "%s is a decimal number of 32 bits", name)
			}
			*field = new(uint32(n))
		}
	}
	if change.Force, err = strconv.ParseBool(cmp.Or(query.Get("force"), "false")); err != nil {
		return change, errcode.Errorf(errcode.Invalid, "force is true or false")
	}
	return change, nil
}

// change makes a change to the call's path, and replies. content is nil if there is none.
func (c volumeCall) change(status int, change vfs.PathChange, content io.ReaderAt) error {
	const nobody = 1<<32 - 1 // chown takes it for "no change"
	if change.Mode != nil && *change.Mode > 0o7777 || change.UID != nil && *change.UID == nobody || change.GID != nil && *change.GID == nobody {
		return errcode.Errorf(errcode.Invalid, "mode is at most 0o7777, and uid and gid are below %d", uint32(nobody))
	}
	change.Path, change.RootOwner = c.path, volumeOwner
	for deadline := time.Now().Add(volumePatience); ; {
		n, err := control.ChangePath(c.ctx, c.store, c.workspace, change, io.NewSectionReader(content, 0, int64(change.Size)))
		busy, isBusy := errors.AsType[*volume.BusyError](err)
		switch {
		case err == nil && status == http.StatusNoContent:
			return c.sendNoContent()
		case err == nil:
			return c.send(status, volumeEntryOf(c.path, n))
		case !isBusy || busy.Holder.Purpose != string(control.OpChangePath) || time.Now().After(deadline):
			return err
		}
		select {
		case <-c.ctx.Done():
			return c.ctx.Err()
		case <-time.After(volumeRetry):
		}
	}
}

func makeVolumeDir(c volumeCall) error {
	change, err := c.making(vfs.MakeDir)
	if err != nil {
		return err
	}
	return c.change(http.StatusCreated, change, nil)
}

func setVolumePath(c volumeCall) error {
	var in struct{ UID, GID, Mode *uint32 }
	if err := c.decode(&in); err != nil {
		return err
	}
	return c.change(http.StatusOK, vfs.PathChange{Action: vfs.SetPath, UID: in.UID, GID: in.GID, Mode: in.Mode}, nil)
}

func removeVolumePath(c volumeCall) error {
	return c.change(http.StatusNoContent, vfs.PathChange{Action: vfs.RemovePath}, nil)
}

// writeVolumeFile takes in the whole file first, so that a slow caller keeps no other from the volume.
func writeVolumeFile(c volumeCall) error {
	change, err := c.making(vfs.WritePath)
	if err != nil {
		return err
	} else if coding := c.r.Header.Get("Content-Encoding"); coding != "" && !strings.EqualFold(coding, "identity") {
		return errcode.Errorf(errcode.Invalid, "snapd does not support the Content-Encoding %.50q for a volume", coding)
	} else if err := c.uploads.Acquire(c.ctx, 1); err != nil {
		return err
	}
	defer c.uploads.Release(1)
	spool, err := os.CreateTemp(c.store.Config().StateDir, "upload-")
	if err != nil {
		return err
	}
	defer spool.Close()
	if err := os.Remove(spool.Name()); err != nil {
		return err
	}
	size, err := io.Copy(spool, io.LimitReader(sentBody{c.upload}, maxVolumeFile+1))
	if err != nil {
		return err
	} else if size > maxVolumeFile {
		return errcode.Errorf(errcode.Invalid, "an upload to a volume may have %d GiB; write a larger file from a sandbox", maxVolumeFile>>30)
	} else if _, err := c.findVolume(); err != nil { // another may have got its name meanwhile
		return err
	}
	change.Size = uint64(size)
	return c.change(http.StatusCreated, change, spool)
}

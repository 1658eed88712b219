package mounts

import (
	"cmp"
	"context"
	"encoding/json"
	"errors"
	"io"
	"path"
	"slices"
	"strconv"
	"strings"

	"golang.org/x/sys/unix"

	"wsfs/internal/fuse/workspacefs"
	"wsfs/internal/guest/link"
	"wsfs/internal/guest/proto"
	"wsfs/internal/storage/volume"
	"wsfs/internal/workspace/control"
	"wsfs/internal/workspace/vfs"
	"wsfs/sandbox/internal/record"
	"wsfs/tarutil"
)

// maxLinks is how many symlinks Linux follows in one path.
const maxLinks = 40

// errNeedsGuest reports that the answer depends on more than the workspace.
var errNeedsGuest = errors.New("only the guest can tell")

// OnlyReads reports whether ReadStored may be able to serve a call.
func OnlyReads(op proto.FileOp) bool {
	return op == proto.FileRead || op == proto.FileStat || op == proto.FileList || op == proto.FilePack
}

// ReadStored serves a call that only reads, for a sandbox that is paused or stopped, with the result
// that its guest would give. If that takes more than the workspace, it reports false, and has written nothing.
func (p *Provider) ReadStored(ctx context.Context, r record.Record, call link.FileCall) (done bool, err error) {
	user, known := userOf(r, call.User)
	if !known || !r.HasWorkspace() || r.DiskAhead && !r.ReadOnly || !isWithin(path.Clean(string(call.Path)), r.WorkspaceDir()) {
		return false, nil
	}
	tree, err := control.Read(ctx, p.volumes, volume.Spec{Workspace: r.WorkspaceName()})
	if err != nil {
		return true, err
	}
	defer tree.Close()
	conn, err := workspacefs.New(ctx, vfs.New(tree), workspacefs.Options{Owner: new(vfs.Owner(r.Account))})
	if err != nil {
		return true, err
	}
	defer conn.Close()
	s := storedTree{path: r.WorkspaceDir(), nested: r.MountPointsBeneath(r.WorkspaceDir())}
	if s.root, err = conn.Root(ctx, user); err != nil {
		return true, err
	}
	err = s.serve(ctx, call)
	if outside, ok := errors.AsType[outsideError](err); ok {
		return true, outside.error
	} else if err == nil || errors.Is(err, errNeedsGuest) {
		return err == nil, nil
	}
	return true, cmp.Or[error](context.Cause(ctx), call.Failure(err))
}

// userOf reports false for a user whom only the guest's /etc/passwd knows.
func userOf(r record.Record, name string) (workspacefs.User, bool) {
	if rights := r.LastRights(); name == rights.User {
		return workspacefs.User{Owner: vfs.Owner(rights.Account), Groups: rights.Groups}, true
	} else if name == "" || name == "root" || name == "0" {
		return workspacefs.User{}, true
	}
	user, group, _ := strings.Cut(name, ":")
	uid, uidErr := strconv.ParseUint(user, 10, 31)
	gid, gidErr := strconv.ParseUint(group, 10, 31)
	return workspacefs.User{Owner: vfs.Owner{UID: uint32(uid), GID: uint32(gid)}}, uidErr == nil && gidErr == nil
}

func isWithin(name, dir string) bool {
	return strings.HasPrefix(name+"/", strings.TrimSuffix(dir, "/")+"/")
}

// storedTree is a workspace at its path in a guest that does not run.
type storedTree struct {
	root   workspacefs.Dir
	path   string
	nested []string // the mount points beneath path, relative to it
}

// place is where a path leads.
type place struct {
	dir  workspacefs.Dir
	name string // in dir; "." is dir itself
	path string // absolute, and through no symlink
}

// resolve follows a path as the guest's kernel would. With ENOENT, it still returns the path.
func (s storedTree) resolve(name string, followLast bool) (place, error) {
	var dirs []workspacefs.Dir // from the root down to at; empty while that is above the workspace
	at, links := "/", 0
	for rest, more := name, true; more; {
		var part string
		if part, rest, more = strings.Cut(rest, "/"); part == "" {
			continue
		}
		next := path.Join(at, part)
		if len(dirs) == 0 {
			// Any other directory up here may be a symlink.
			if at = next; part == ".." || !isWithin(s.path, at) {
				return place{}, errNeedsGuest
			} else if at == s.path {
				dirs = append(dirs, s.root)
			}
			continue
		}
		dir := dirs[len(dirs)-1]
		if err := dir.Search(); err != nil {
			return place{}, err
		}
		switch {
		case part == ".":
			continue
		case part == "..":
			if at, dirs = next, dirs[:len(dirs)-1]; len(dirs) == 0 && at != "/" {
				return place{}, errNeedsGuest
			}
			continue
		case slices.Contains(s.nested, strings.TrimPrefix(next, s.path+"/")):
			return place{}, errNeedsGuest
		}
		stat, err := dir.Stat(part)
		if err != nil {
			return place{path: path.Join(next, rest)}, err
		}
		if stat.Mode&unix.S_IFMT == unix.S_IFLNK && (more || followLast) {
			if links++; links > maxLinks {
				return place{}, unix.ELOOP
			}
			target, err := dir.Readlink(part)
			if err != nil {
				return place{}, err
			} else if path.IsAbs(target) {
				at, dirs = "/", nil
			}
			if more {
				target += "/" + rest
			}
			rest, more = target, true
			continue
		} else if !more {
			return place{dir, part, next}, nil
		}
		if dir, err = dir.Enter(part); err != nil {
			return place{}, err
		}
		at, dirs = next, append(dirs, dir)
	}
	if len(dirs) == 0 {
		return place{}, errNeedsGuest
	}
	return place{dirs[len(dirs)-1], ".", at}, nil
}

func (s storedTree) serve(ctx context.Context, call link.FileCall) error {
	name, follow := string(call.Path), !call.NoFollow
	if call.Op == proto.FilePack {
		if follow = false; string(call.Name) == "." {
			name += "/." // as tarutil does
		}
	}
	at, err := s.resolve(name, follow)
	if call.MissingOK && errors.Is(err, unix.ENOENT) {
		*call.Result.(*proto.FileInfo) = proto.FileInfo{Path: []byte(at.path)}
		return nil
	} else if err != nil {
		return err
	}
	switch call.Op {
	case proto.FileStat:
		info, err := describeStored(at.dir, at.name)
		info.Path = []byte(at.path)
		*call.Result.(*proto.FileInfo) = info
		return err
	case proto.FileRead:
		return at.read(callerStreams{call}, call.Offset, call.Length)
	case proto.FileList:
		return at.list(callerStreams{call}, string(call.Name), int(call.Length))
	}
	if slices.ContainsFunc(s.nested, func(point string) bool { return isWithin(s.path+"/"+point, at.path) }) {
		return errNeedsGuest
	}
	*call.Result.(*tarutil.Summary), err = tarutil.PackFrom(ctx, callerStreams{call}, at.dir, at.name, string(call.Name))
	return err
}

func describeStored(dir tarutil.Source, name string) (proto.FileInfo, error) {
	st, err := dir.Stat(name)
	info := proto.FileInfo{Mode: st.Mode, Size: st.Size, UID: st.Uid, GID: st.Gid, ModTime: proto.UnixTime{st.Mtim.Sec, st.Mtim.Nsec}}
	if err == nil && st.Mode&unix.S_IFMT == unix.S_IFLNK {
		var target string
		target, err = dir.Readlink(name)
		info.Target = []byte(target)
	}
	return info, err
}

func (at place) read(dst io.Writer, offset, length int64) error {
	stat, err := at.dir.Stat(at.name)
	if err == nil {
		err = proto.RegularOnly(stat.Mode)
	}
	if err != nil {
		return err
	}
	file, err := at.dir.OpenFile(at.name)
	if err != nil {
		return err
	}
	defer file.Close()
	left := min(stat.Size-offset, cmp.Or(length, stat.Size))
	for buf := make([]byte, max(0, min(left, proto.PipeChunk))); left > 0; {
		n, err := file.Pread(buf[:min(left, int64(len(buf)))], offset)
		if n == 0 || err != nil {
			return err
		} else if _, err := dst.Write(buf[:n]); err != nil {
			return err
		}
		offset, left = offset+int64(n), left-int64(n)
	}
	return nil
}

func (at place) list(dst io.Writer, after string, limit int) error {
	dir, err := at.dir.OpenDir(at.name)
	if err != nil {
		return err
	}
	defer dir.Close()
	var names []string
	for more := true; more && len(names) <= limit; {
		var batch []string
		if batch, more, err = dir.Names(after); err != nil {
			return err
		} else if names = append(names, batch...); more {
			after = names[len(names)-1]
		}
	}
	listing := proto.Listing{Dir: []byte(at.path)}
	if len(names) > limit {
		names, listing.Next = names[:limit], []byte(names[limit-1])
	}
	for _, name := range names {
		info, err := describeStored(dir, name)
		if err != nil {
			return err
		}
		info.Path = []byte(name)
		listing.Entries = append(listing.Entries, info)
	}
	return json.NewEncoder(dst).Encode(listing)
}

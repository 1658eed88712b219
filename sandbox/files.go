package sandbox

import (
	"cmp"
	"context"
	"encoding/base64"
	"encoding/json"
	"errors"
	"fmt"
	"io"
	"path"
	"strings"
	"time"

	"golang.org/x/sys/unix"

	"wsfs/client"
	"wsfs/internal/base/errcode"
	"wsfs/internal/base/rawname"
	"wsfs/internal/guest/link"
	"wsfs/internal/guest/proto"
	"wsfs/tarutil"
)

const (
	maxUserName = 256

	// maxEntryText bounds the JSON of one entry of a listing, with a link's target.
	maxEntryText = 8 << 10
)

var fileCodes = map[string]errcode.Code{
	proto.CodeNoFile:       errcode.NoFile,
	proto.CodeFileExists:   errcode.FileExists,
	proto.CodePermission:   errcode.Permission,
	proto.CodeReadOnly:     errcode.GuestReadOnly,
	proto.CodeIsDirectory:  errcode.IsDirectory,
	proto.CodeNotDirectory: errcode.NotDirectory,
	proto.CodeNotEmpty:     errcode.NotEmpty,
	proto.CodeSpecialFile:  errcode.SpecialFile,
	proto.CodeNoSpace:      errcode.GuestNoSpace,
	proto.CodeBadPath:      errcode.Invalid,
	proto.CodeBadArchive:   errcode.BadArchive,
	proto.CodeNoPipe:       errcode.Limit,
	proto.CodeAbandoned:    errcode.WrongState,
}

// Files is the daemon's side of [client.Files], whose methods say what these do.
// A call stands still while the jobs are frozen, and fails if the VM leaves.
type Files struct {
	m             *Manager
	sandbox, user string
}

// Files returns a sandbox's files as user sees them, or else as its own user does.
func (m *Manager) Files(sandbox, user string) Files { return Files{m, sandbox, user} }

type fileCall = proto.FileCall

func (f Files) call(ctx context.Context, name string, call link.FileCall) error {
	switch {
	case name == "" || strings.Contains(name+string(call.Name), "\x00") || max(len(name), len(call.Name)) > proto.MaxPath:
		return errcode.Errorf(errcode.Invalid, "a path has 1 to %d bytes, and no NUL", proto.MaxPath)
	case len(f.user) > maxUserName:
		return errcode.Errorf(errcode.Invalid, "a user's name has at most %d bytes", maxUserName)
	case call.Mode != nil && *call.Mode > 0o7777:
		return errcode.Errorf(errcode.Invalid, "a mode is at most 7777, in octal")
	case call.Offset < 0 || call.Length < 0:
		return errcode.Errorf(errcode.Invalid, "an offset or a length cannot be negative")
	}
	return f.m.withGuest(ctx, f.sandbox, func(v *vm) error {
		r := v.claim.record()
		if !path.IsAbs(name) {
			name = r.workDir() + "/" + name // not cleaned: ".." after a symlink is the guest's to resolve
		}
		call.Path, call.User = []byte(name), cmp.Or(f.user, r.user())
		call.Stall, call.Frozen, call.Gate = v.m.opts.GuestTimeout, v.frozen, v.gate.RLocker()
		err := v.guest.CallFile(ctx, call)
		if refused, ok := errors.AsType[*proto.Error](err); ok && fileCodes[refused.Code] != "" {
			return errcode.Errorf(fileCodes[refused.Code], "%s", refused.Message)
		} else if err == nil && r.ModeInUse == client.FUSE && mayHaveWritten(call, r.root()) {
			return v.awaitWorkspace(ctx)
		}
		return err
	})
}

// mayHaveWritten reports whether a finished call may have written files beneath dir.
// Only a single file's path comes back with its symlinks resolved.
func mayHaveWritten(call link.FileCall, dir string) bool {
	if info, ok := call.Result.(*proto.FileInfo); ok && call.Op == proto.FileWrite {
		return strings.HasPrefix(string(info.Path), dir+"/")
	}
	return call.Op == proto.FileUnpack
}

// awaitWorkspace returns once the store has all that the guest has written to its workspace.
func (v *vm) awaitWorkspace(ctx context.Context) error {
	if w := v.workspace.writer(); w != nil {
		if err := w.AwaitStored(ctx); err != nil {
			return fmt.Errorf("the sandbox has the files, but the store does not yet have its workspace: %w", err)
		}
	}
	return nil
}

// frozen reports whether the jobs are frozen or being thawed, without waiting.
func (v *vm) frozen() bool {
	if !v.freezing.TryLock() {
		return true
	}
	defer v.freezing.Unlock()
	return v.freezes > 0
}

// Read copies a regular file to dst.
func (f Files) Read(ctx context.Context, name string, dst io.Writer, part client.FileRange) error {
	return f.call(ctx, name, link.FileCall{FileCall: fileCall{Op: proto.FileRead, Offset: part.Offset, Length: part.Length}, Output: dst})
}

// Write makes a file hold src.
func (f Files) Write(ctx context.Context, name string, src io.Reader, opts client.WriteFileOptions) (client.FileInfo, error) {
	call := fileCall{Op: proto.FileWrite, Mode: opts.Mode, Recursive: !opts.NoParents}
	if !opts.ModTime.IsZero() {
		call.ModTime = &proto.UnixTime{opts.ModTime.Unix(), int64(opts.ModTime.Nanosecond())}
	}
	var info proto.FileInfo
	err := f.call(ctx, name, link.FileCall{FileCall: call, Input: src, Result: &info})
	return fileInfo(string(info.Path), info), err
}

// Stat describes a file.
func (f Files) Stat(ctx context.Context, name string, opts client.StatOptions) (client.FileInfo, error) {
	var info proto.FileInfo
	call := fileCall{Op: proto.FileStat, NoFollow: opts.NoFollow, MissingOK: opts.MissingOK}
	err := f.call(ctx, name, link.FileCall{FileCall: call, Result: &info})
	return fileInfo(string(info.Path), info), err
}

// List returns up to limit entries of a directory, from an earlier page's Next on.
func (f Files) List(ctx context.Context, name, cursor string, limit int) (client.FilePage, error) {
	page := client.FilePage{Entries: []client.FileInfo{}}
	after, err := base64.RawURLEncoding.DecodeString(cursor)
	if err != nil || limit < 1 || limit > proto.MaxListing {
		return page, errcode.Errorf(errcode.Invalid, "a page has 1 to %d entries, and its cursor is the \"next\" of the one before", proto.MaxListing)
	}
	text := &boundedText{room: (limit + 1) * maxEntryText}
	call := fileCall{Op: proto.FileList, Name: after, Length: int64(limit)}
	if err := f.call(ctx, name, link.FileCall{FileCall: call, Output: text}); err != nil {
		return page, err
	}
	// An array of fixed size keeps a guest from making much of little text.
	var listing struct {
		proto.Listing
		Entries [proto.MaxListing]*proto.FileInfo `json:"entries"`
	}
	if json.Unmarshal(text.bytes, &listing) != nil || len(listing.Dir) > 2*proto.MaxPath ||
		listing.Next != nil && string(listing.Next) <= string(after) {
		return page, errBadListing
	}
	for _, entry := range listing.Entries[:limit] {
		if entry == nil {
			break
		} else if base := string(entry.Path); base == "" || base == "." || base == ".." || strings.ContainsAny(base, "/\x00") {
			return page, errBadListing
		}
		page.Entries = append(page.Entries, fileInfo(path.Join(string(listing.Dir), string(entry.Path)), *entry))
	}
	page.Next = base64.RawURLEncoding.EncodeToString(listing.Next)
	return page, nil
}

var errBadListing = errors.New("the sandbox's agent sent a malformed listing")

type boundedText struct {
	bytes []byte
	room  int
}

func (t *boundedText) Write(b []byte) (int, error) {
	if len(t.bytes)+len(b) > t.room {
		return 0, errBadListing
	}
	t.bytes = append(t.bytes, b...)
	return len(b), nil
}

// Mkdir makes a directory.
func (f Files) Mkdir(ctx context.Context, name string, opts client.MkdirOptions) error {
	return f.call(ctx, name, link.FileCall{FileCall: fileCall{Op: proto.FileMkdir, Mode: opts.Mode, Recursive: opts.Parents}})
}

// Remove removes a file or a directory, which must be empty unless recursive is set.
func (f Files) Remove(ctx context.Context, name string, recursive bool) error {
	return f.call(ctx, name, link.FileCall{FileCall: fileCall{Op: proto.FileRemove, Recursive: recursive}})
}

// Pack runs [tarutil.Pack] in the guest.
func (f Files) Pack(ctx context.Context, dst io.Writer, name, as string) (s tarutil.Summary, err error) {
	err = f.call(ctx, name, link.FileCall{FileCall: fileCall{Op: proto.FilePack, Name: []byte(as)}, Output: dst, Result: &s})
	return checkSummary(s), err
}

// Unpack runs [tarutil.Unpack] in the guest.
func (f Files) Unpack(ctx context.Context, src io.Reader, dir, only string) (s tarutil.Summary, err error) {
	err = f.call(ctx, dir, link.FileCall{FileCall: fileCall{Op: proto.FileUnpack, Name: []byte(only)}, Input: src, Result: &s})
	return checkSummary(s), err
}

// checkSummary makes what a guest says as safe to print as tarutil promises.
func checkSummary(s tarutil.Summary) tarutil.Summary {
	const maxText = 512
	s.SHA256, s.Compression = link.Printable(s.SHA256, maxText), tarutil.Compression(link.Printable(string(s.Compression), maxText))
	for _, report := range []tarutil.Report{s.Excluded, s.LeftOut, s.Changed} {
		for i, note := range report.First {
			report.First[i].Reason = link.Printable(note.Reason, maxText)
		}
	}
	return s
}

var fileTypes = map[uint32]client.FileType{
	0: client.TypeMissing, unix.S_IFREG: client.TypeFile, unix.S_IFDIR: client.TypeDirectory,
	unix.S_IFLNK: client.TypeSymlink, unix.S_IFIFO: client.TypeFIFO, unix.S_IFSOCK: client.TypeSocket,
}

func fileInfo(name string, i proto.FileInfo) client.FileInfo {
	const firstJSONTime, lastJSONTime = -62135596800, 253402300799 // the years 1 and 9999
	base, target := path.Base(name), string(i.Target)
	return client.FileInfo{
		Name: base, Path: name, Target: target,
		NameBase64: rawname.Base64(base), PathBase64: rawname.Base64(name), TargetBase64: rawname.Base64(target),
		Type: cmp.Or(fileTypes[i.Mode&unix.S_IFMT], client.TypeDevice), Mode: i.Mode & 0o7777, Size: i.Size, UID: i.UID, GID: i.GID,
		ModTime: time.Unix(min(max(i.ModTime[0], firstJSONTime), lastJSONTime), min(max(i.ModTime[1], 0), 999_999_999)).UTC(),
	}
}

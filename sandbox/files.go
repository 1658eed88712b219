package sandbox

import (
	"cmp"
	"context"
	"crypto/sha256"
	"encoding/base64"
	"encoding/hex"
	"encoding/json"
	"errors"
	"fmt"
	"io"
	"path"
	"slices"
	"strings"
	"time"

	"golang.org/x/sys/unix"

	"wsfs/internal/base/errcode"
	"wsfs/internal/guest/link"
	"wsfs/internal/guest/proto"
	"wsfs/sandbox/internal/guest"
	"wsfs/sandbox/internal/mounts"
	"wsfs/sandbox/internal/record"
	"wsfs/sandbox/model"
	"wsfs/tarutil"
)

const (
	maxUserName = 256

	// maxEntryText bounds the JSON of one entry of a listing, with a link's target.
	maxEntryText = 8 << 10
)

// Files is the files of one sandbox, as one of its users sees them. A relative path starts
// where commands do. A call waits while the jobs are frozen, and fails if the VM leaves.
//
// The workspace of a paused or stopped sandbox is read from the store. Any other call resumes a
// sandbox that pauses when idle, and fails for any other that does not run.
type Files struct {
	lifecycle     *lifecycle
	sandbox, user string
}

// Files returns a sandbox's files as user sees them, or else as its own user does.
func (m *Manager) Files(sandbox, user string) Files { return Files{m.lifecycle, sandbox, user} }

type fileCall = proto.FileCall

var errBadPath = errcode.Errorf(errcode.Invalid, "a path has 1 to %d bytes, and no NUL", proto.MaxPath)

func (f Files) check(name string, call link.FileCall) error {
	switch {
	case name == "" || strings.Contains(name+string(call.Name), "\x00") || max(len(name), len(call.Name)) > proto.MaxPath:
		return errBadPath
	case len(f.user) > maxUserName:
		return errcode.Errorf(errcode.Invalid, "a user's name has at most %d bytes", maxUserName)
	case call.Mode != nil && *call.Mode > 0o7777:
		return errcode.Errorf(errcode.Invalid, "a mode is at most 7777, in octal")
	case call.Offset < 0 || call.Length < 0:
		return errcode.Errorf(errcode.Invalid, "an offset or a length cannot be negative")
	}
	return nil
}

func (f Files) call(ctx context.Context, name string, call link.FileCall) error {
	if err := f.check(name, call); err != nil {
		return err
	}
	if done, err := f.readStored(ctx, name, call); done || err != nil {
		return err
	}
	return f.lifecycle.withGuest(ctx, f.sandbox, func(v *vm) error {
		r := v.claim.Record()
		call := f.addressed(r, name, call)
		call.Stall, call.Frozen, call.StartLock = v.guest.Timeout, v.guest.Frozen, v.guest.NewCalls
		done, err := v.mounts.CopyTree(ctx, call)
		if !done {
			err = v.guest.Agent.CallFile(ctx, call)
		}
		if err != nil || r.ModeInUse != model.FUSE || !mayHaveWritten(call, r.WorkspaceDir()) {
			return err
		}
		if err := v.mounts.Workspace.AwaitStored(ctx); err != nil {
			return fmt.Errorf("the sandbox has the files, but the store does not yet have its workspace: %w", err)
		}
		return nil
	})
}

// addressed gives a call its path and its user.
func (f Files) addressed(r record.Record, name string, call link.FileCall) link.FileCall {
	if !path.IsAbs(name) && !call.Op.AsRoot() {
		name = r.WorkDir() + "/" + name // not cleaned: ".." after a symlink is the guest's to resolve
	}
	call.Path, call.User = []byte(name), cmp.Or(f.user, r.JobUser())
	return call
}

// readStored serves a call from the workspace of a sandbox that is at rest, if it can.
func (f Files) readStored(ctx context.Context, name string, call link.FileCall) (done bool, err error) {
	if !mounts.OnlyReads(call.Op) {
		return false, nil
	}
	r, ok, err := f.lifecycle.atRest(ctx, f.sandbox)
	if ok {
		done, err = f.lifecycle.mountProvider.ReadStored(ctx, r, f.addressed(r, name, call))
	}
	return done, guest.WithCode(err)
}

// rightsOf returns what the record's Rights is to be, for a user that the guest has looked up.
func rightsOf(user string, found proto.Features) *record.Rights {
	const maxGroups = 64 // the record is written often
	if user == "" {
		return nil
	}
	return &record.Rights{User: user, Account: record.Account(found.Account), Groups: slices.Clone(found.Groups[:min(len(found.Groups), maxGroups)])}
}

// askRights looks the sandbox's user up again, since a job may have changed its groups. If the
// guest does not say, the rights stay as they were.
func (v *vm) askRights(ctx context.Context) *record.Rights {
	const patience = 5 * time.Second
	r := v.claim.Record()
	if r.JobUser() == "" {
		return nil
	}
	ctx, cancel := context.WithTimeout(ctx, patience)
	defer cancel()
	found, err := v.guest.Agent.Features(ctx, proto.Probe{User: r.JobUser()})
	if err != nil {
		return r.Rights
	}
	return rightsOf(r.JobUser(), found)
}

// mayHaveWritten reports whether a finished call may have written files beneath dir.
// Only a single file's path comes back with its symlinks resolved.
func mayHaveWritten(call link.FileCall, dir string) bool {
	if info, ok := call.Result.(*proto.FileInfo); ok && call.Op == proto.FileWrite {
		return strings.HasPrefix(string(info.Path), dir+"/")
	} else if entry, ok := call.Result.(*proto.Entry); ok && (call.Op == proto.RootWrite || call.Op == proto.RootMove) {
		return strings.HasPrefix(string(entry.Resolved), dir+"/")
	}
	return call.Op == proto.FileUnpack
}

// Read copies a regular file to dst.
func (f Files) Read(ctx context.Context, name string, dst io.Writer, part model.FileRange) error {
	return f.call(ctx, name, link.FileCall{FileCall: fileCall{Op: proto.FileRead, Offset: part.Offset, Length: part.Length}, Output: dst})
}

// Write makes a file hold src. The file changes only once src has ended without an error.
func (f Files) Write(ctx context.Context, name string, src io.Reader, opts model.WriteFileOptions) (model.FileInfo, error) {
	if opts.IfSHA256 != "" {
		unlock, err := f.lifecycle.rewriting.Lock(ctx, f.sandbox)
		if err != nil {
			return model.FileInfo{}, err
		}
		defer unlock()
		if err := f.checkContent(ctx, name, opts.IfSHA256); err != nil {
			return model.FileInfo{}, err
		}
	}
	call := fileCall{Op: proto.FileWrite, Mode: opts.Mode, Recursive: !opts.NoParents}
	if !opts.ModTime.IsZero() {
		call.ModTime = &proto.UnixTime{opts.ModTime.Unix(), int64(opts.ModTime.Nanosecond())}
	}
	var info proto.FileInfo
	err := f.call(ctx, name, link.FileCall{FileCall: call, Input: src, Result: &info})
	return fileInfo(string(info.Path), info), err
}

func (f Files) checkContent(ctx context.Context, name, wantSHA256 string) error {
	hash := sha256.New()
	err := f.Read(ctx, name, hash, model.FileRange{})
	if err == nil && !strings.EqualFold(hex.EncodeToString(hash.Sum(nil)), wantSHA256) {
		return errcode.Errorf(errcode.Busy, "%q has changed since it was read, and was not written", name)
	}
	return err
}

// Stat describes a file.
func (f Files) Stat(ctx context.Context, name string, opts model.StatOptions) (model.FileInfo, error) {
	var info proto.FileInfo
	call := fileCall{Op: proto.FileStat, NoFollow: opts.NoFollow, MissingOK: opts.MissingOK}
	err := f.call(ctx, name, link.FileCall{FileCall: call, Result: &info})
	return fileInfo(string(info.Path), info), err
}

// List returns up to limit entries of a directory, from an earlier page's Next on.
func (f Files) List(ctx context.Context, name, cursor string, limit int) (model.FilePage, error) {
	page := model.FilePage{}
	after, err := base64.RawURLEncoding.DecodeString(cursor)
	if err != nil || limit < 1 || limit > proto.MaxListing {
		return page, errcode.Errorf(errcode.Invalid, "a page has 1 to %d entries, and its cursor is the \"next\" of the one before", proto.MaxListing)
	}
	text := &boundedText{room: (limit + 1) * maxEntryText}
	call := fileCall{Op: proto.FileList, Name: after, Length: int64(limit)}
	if err := f.call(ctx, name, link.FileCall{FileCall: call, Output: text}); err != nil {
		return page, err
	}
	// An array of fixed size bounds the memory that a short but hostile reply can claim.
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
func (f Files) Mkdir(ctx context.Context, name string, opts model.MkdirOptions) error {
	return f.call(ctx, name, link.FileCall{FileCall: fileCall{Op: proto.FileMkdir, Mode: opts.Mode, Recursive: opts.Parents}})
}

// Remove removes a file or a directory, which must be empty unless recursive is set.
func (f Files) Remove(ctx context.Context, name string, recursive bool) error {
	return f.call(ctx, name, link.FileCall{FileCall: fileCall{Op: proto.FileRemove, Recursive: recursive}})
}

// Own gives files to the user, whoever has them now. Their names are relative to dir, and a
// symbolic link is changed itself.
func (f Files) Own(ctx context.Context, dir string, names ...string) error {
	if len(names) == 0 {
		return nil
	}
	return f.call(ctx, dir, link.FileCall{FileCall: fileCall{Op: proto.FileOwn}, Input: strings.NewReader(strings.Join(names, "\x00") + "\x00")})
}

// Pack is [tarutil.Pack] on the guest's files.
func (f Files) Pack(ctx context.Context, dst io.Writer, name, as string) (s tarutil.Summary, err error) {
	err = f.call(ctx, name, link.FileCall{FileCall: fileCall{Op: proto.FilePack, Name: []byte(as)}, Output: dst, Result: &s})
	return checkSummary(s), err
}

// Unpack is [tarutil.Unpack] on the guest's files.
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

var fileTypes = map[uint32]model.FileType{
	0: model.TypeMissing, unix.S_IFREG: model.TypeFile, unix.S_IFDIR: model.TypeDirectory,
	unix.S_IFLNK: model.TypeSymlink, unix.S_IFIFO: model.TypeFIFO, unix.S_IFSOCK: model.TypeSocket,
}

func fileInfo(name string, i proto.FileInfo) model.FileInfo {
	const firstJSONTime, lastJSONTime = -62135596800, 253402300799 // the years 1 and 9999
	base, target := path.Base(name), string(i.Target)
	return model.FileInfo{
		Name: base, Path: name, Target: target,
		Type: cmp.Or(fileTypes[i.Mode&unix.S_IFMT], model.TypeDevice), Mode: i.Mode & 0o7777, Size: i.Size, UID: i.UID, GID: i.GID,
		ModTime: time.Unix(min(max(i.ModTime[0], firstJSONTime), lastJSONTime), min(max(i.ModTime[1], 0), 999_999_999)).UTC(),
	}
}

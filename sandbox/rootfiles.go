package sandbox

import (
	"bytes"
	"cmp"
	"context"
	"encoding/json"
	"io"
	"strconv"

	"wsfs/internal/base/errcode"
	"wsfs/internal/guest/link"
	"wsfs/internal/guest/proto"
	"wsfs/sandbox/model"
)

// maxMetadataKey is what the name of an extended attribute has room for.
const maxMetadataKey = 255 - len(proto.MetadataPrefix)

// RootFiles is the files of a sandbox that runs, with root's rights and on behalf of a user. That user owns
// what the calls create, which includes missing parents. A path that is relative, or that starts with "~",
// starts at the user's home, and ".." is taken as text.
type RootFiles struct{ files Files }

// AsRoot returns the files on behalf of f's user.
func (f Files) AsRoot() RootFiles { return RootFiles{f} }

// Read is Files.Read.
func (f RootFiles) Read(ctx context.Context, name string, dst io.Writer, part model.FileRange) error {
	return f.files.call(ctx, name, link.FileCall{FileCall: fileCall{Op: proto.RootRead, Offset: part.Offset, Length: part.Length}, Output: dst})
}

// Write is Files.Write, and also replaces the file's metadata. It returns the absolute path. A file that
// exists keeps its owner.
func (f RootFiles) Write(ctx context.Context, name string, src io.Reader, metadata map[string]string) (string, error) {
	size := 0
	for key, value := range metadata {
		if size += len(proto.MetadataPrefix) + len(key) + len(value); key == "" || len(key) > maxMetadataKey || size > proto.MaxMetadata {
			return "", errcode.Errorf(errcode.Invalid, "a key of a file's metadata has 1 to %d bytes, and all of them have %d, with their values and %d more each",
				maxMetadataKey, proto.MaxMetadata, len(proto.MetadataPrefix))
		}
	}
	e, err := f.entry(ctx, name, link.FileCall{FileCall: fileCall{Op: proto.RootWrite, Recursive: true, Metadata: metadata}, Input: src})
	return e.Path, err
}

// Stat describes a file.
func (f RootFiles) Stat(ctx context.Context, name string) (model.FileEntry, error) {
	return f.entry(ctx, name, link.FileCall{FileCall: fileCall{Op: proto.RootStat}})
}

// Mkdir makes a directory, which must not exist.
func (f RootFiles) Mkdir(ctx context.Context, name string) (model.FileEntry, error) {
	return f.entry(ctx, name, link.FileCall{FileCall: fileCall{Op: proto.RootMkdir}})
}

// Move renames a file or a directory. Between filesystems it copies it, and then removes the original.
func (f RootFiles) Move(ctx context.Context, name, to string) (model.FileEntry, error) {
	if to == "" {
		return model.FileEntry{}, errBadPath
	}
	return f.entry(ctx, name, link.FileCall{FileCall: fileCall{Op: proto.RootMove, Name: []byte(to)}})
}

// Remove removes a file or a tree, if there is one.
func (f RootFiles) Remove(ctx context.Context, name string) error {
	return f.files.call(ctx, name, link.FileCall{FileCall: fileCall{Op: proto.RootRemove}})
}

// Walk visits what is in a directory, down to depth levels, by name and each directory before its content.
func (f RootFiles) Walk(ctx context.Context, name string, depth int64, visit func(model.FileEntry) error) error {
	lines := &lineWriter[proto.Entry]{take: func(e proto.Entry) error { return visit(fileEntry(e)) }}
	err := f.files.call(ctx, name, link.FileCall{FileCall: fileCall{Op: proto.RootWalk, Length: depth}, Output: lines})
	return cmp.Or(err, lines.end())
}

func (f RootFiles) entry(ctx context.Context, name string, call link.FileCall) (model.FileEntry, error) {
	var e proto.Entry
	call.Result = &e
	err := f.files.call(ctx, name, call)
	if err == nil && len(e.Path) > 2*proto.MaxPath {
		err = errBadListing
	}
	return fileEntry(e), err
}

func fileEntry(e proto.Entry) model.FileEntry {
	target := fileInfo("", proto.FileInfo{Mode: e.TargetMode})
	return model.FileEntry{
		FileInfo: fileInfo(string(e.Path), e.FileInfo), TargetType: target.Type, TargetMode: target.Mode, Metadata: e.Metadata,
		Owner: cmp.Or(e.Owner, strconv.FormatUint(uint64(e.UID), 10)), Group: cmp.Or(e.Group, strconv.FormatUint(uint64(e.GID), 10)),
	}
}

// lineWriter decodes the lines of JSON that a guest sends.
type lineWriter[T any] struct {
	take    func(T) error
	partial []byte
}

func (w *lineWriter[T]) Write(b []byte) (int, error) {
	for line := range bytes.Lines(b) {
		if len(w.partial)+len(line) > proto.MaxEntry {
			return 0, errBadListing
		} else if w.partial = append(w.partial, line...); line[len(line)-1] != '\n' {
			break
		}
		var value T
		if json.Unmarshal(w.partial, &value) != nil {
			return 0, errBadListing
		} else if err := w.take(value); err != nil {
			return 0, err
		}
		w.partial = w.partial[:0]
	}
	return len(b), nil
}

func (w *lineWriter[T]) end() error {
	if len(w.partial) > 0 {
		return errBadListing
	}
	return nil
}

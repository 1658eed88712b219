package client

import (
	"context"
	"encoding/base64"
	"fmt"
	"io"
	"iter"
	"net/http"
	"time"

	"wsfs/tarutil"
)

// FileType is the kind of a file.
type FileType string

// The types of a FileInfo.
const (
	TypeFile      FileType = "file"
	TypeDirectory FileType = "directory"
	TypeSymlink   FileType = "symlink"
	TypeFIFO      FileType = "fifo"
	TypeSocket    FileType = "socket"
	TypeDevice    FileType = "device"
	TypeMissing   FileType = "missing" // only with StatOptions.MissingOK
)

// FileInfo describes a file in a guest. Its names come from the guest, and are not safe to print. A
// Client decodes their exact bytes into Name, Path and Target.
type FileInfo struct {
	Name    string    `json:"name"`
	Path    string    `json:"path" doc:"The absolute path, with symbolic links resolved"`
	Type    FileType  `json:"type" enum:"file,directory,symlink,fifo,socket,device,missing"`
	Size    int64     `json:"size"`
	Mode    uint32    `json:"mode" doc:"The 12 permission bits"`
	UID     uint32    `json:"uid"`
	GID     uint32    `json:"gid"`
	ModTime time.Time `json:"mod_time"`
	Target  string    `json:"target,omitempty" doc:"The target of a symbolic link"`

	NameBase64   string `json:"name_base64,omitempty" doc:"The bytes of a name that is not UTF-8"`
	PathBase64   string `json:"path_base64,omitempty" doc:"The bytes of a path that is not UTF-8"`
	TargetBase64 string `json:"target_base64,omitempty" doc:"The bytes of a target that is not UTF-8"`
}

func (i FileInfo) exact() FileInfo {
	for text, encoded := range map[*string]string{&i.Name: i.NameBase64, &i.Path: i.PathBase64, &i.Target: i.TargetBase64} {
		if raw, err := base64.StdEncoding.DecodeString(encoded); err == nil && encoded != "" {
			*text = string(raw)
		}
	}
	return i
}

// FilePage is one page of a directory listing, sorted by the bytes of the names.
type FilePage struct {
	Entries []FileInfo `json:"entries"`
	Next    string     `json:"next,omitempty" doc:"The cursor of the next page, if there is one"`
}

// Files accesses the files of a sandbox as one user. A relative path starts in the default working
// directory of commands.
type Files struct {
	c             *Client
	sandbox, user string
}

// Files returns a sandbox's files as user sees them. user is NAME or UID with an optional :GROUP,
// or "" for the sandbox's own user.
func (c *Client) Files(sandbox, user string) Files { return Files{c, sandbox, user} }

func (f Files) route(call, path string, values map[string]any) string {
	values["path"], values["user"] = path, f.user
	return route("sandboxes", f.sandbox, "files") + call + "?" + query(values).Encode()
}

func octal(mode *uint32) string {
	if mode == nil {
		return ""
	}
	return fmt.Sprintf("%04o", *mode)
}

// FileRange selects a range of a file. A Length of zero means up to the end.
type FileRange struct{ Offset, Length int64 }

// Read copies a regular file to dst. After an error, dst may have part of it.
func (f Files) Read(ctx context.Context, path string, dst io.Writer, opts FileRange) error {
	_, err := f.c.download(ctx, f.route("", path, map[string]any{"offset": opts.Offset, "length": opts.Length, "summary": true}), dst)
	return err
}

// WriteFileOptions configures Write. The zero value is ready to use.
type WriteFileOptions struct {
	// Mode is the 12 permission bits. By default a new file has 0644, and one that
	// exists keeps its own.
	Mode    *uint32
	ModTime time.Time
	// NoParents makes a missing parent directory an error. By default it is created.
	NoParents bool
	// IfSHA256, if set, fails with CodeBusy unless the file's content has this hash, in hex. Such writes
	// take turns, so none of them undoes another. A job's writes do not wait for them.
	IfSHA256 string
}

// Write replaces a file's content with src. The file changes only after src has been read to its
// end without an error.
//
// It follows symlinks. The new file gets the old one's owner, permissions and extended
// attributes, and needs room beside it. A crash may leave a file named .snapd-part-*, and a
// snapshot that is taken meanwhile may contain one.
func (f Files) Write(ctx context.Context, path string, src io.Reader, opts WriteFileOptions) (FileInfo, error) {
	values := map[string]any{"mode": octal(opts.Mode), "no_parents": opts.NoParents}
	if opts.IfSHA256 != "" {
		values["if_sha256"] = opts.IfSHA256
	}
	if !opts.ModTime.IsZero() {
		values["mod_time"] = opts.ModTime.UTC().Format(time.RFC3339Nano)
	}
	info, err := upload[FileInfo](ctx, f.c, f.route("", path, values), src)
	return info.exact(), err
}

// StatOptions configures Stat. The zero value is ready to use.
type StatOptions struct {
	// NoFollow describes a symbolic link itself.
	NoFollow bool
	// MissingOK makes Stat of a missing file return TypeMissing and the Path that a write would
	// create, instead of an error with CodeNoFile.
	MissingOK bool
}

// Stat describes a file.
func (f Files) Stat(ctx context.Context, path string, opts StatOptions) (FileInfo, error) {
	values := map[string]any{"no_follow": opts.NoFollow, "missing_ok": opts.MissingOK}
	info, err := call[FileInfo](ctx, f.c, http.MethodGet, f.route("/stat", path, values), nil)
	return info.exact(), err
}

// List yields a directory's entries, sorted by the bytes of their names, and fetches them page by
// page. It stops after yielding an error.
func (f Files) List(ctx context.Context, path string) iter.Seq2[FileInfo, error] {
	return func(yield func(FileInfo, error) bool) {
		for cursor, more := "", true; more; more = cursor != "" {
			page, err := call[FilePage](ctx, f.c, http.MethodGet, f.route("/list", path, map[string]any{"cursor": cursor}), nil)
			if err != nil {
				yield(FileInfo{}, err)
				return
			}
			for _, entry := range page.Entries {
				if !yield(entry.exact(), nil) {
					return
				}
			}
			cursor = page.Next
		}
	}
}

// MkdirOptions configures Mkdir. The zero value is ready to use.
type MkdirOptions struct {
	Mode *uint32 // 0755 by default
	// Parents makes missing parents too, and accepts a directory that exists.
	Parents bool
}

// Mkdir makes a directory.
func (f Files) Mkdir(ctx context.Context, path string, opts MkdirOptions) error {
	return f.c.do(ctx, http.MethodPost, f.route("/mkdir", path, map[string]any{"mode": octal(opts.Mode), "parents": opts.Parents}), nil)
}

// Remove removes a file, a symbolic link or an empty directory.
func (f Files) Remove(ctx context.Context, path string) error {
	return f.c.do(ctx, http.MethodDelete, f.route("", path, map[string]any{}), nil)
}

// RemoveTree is like Remove, but also removes a directory with everything in it.
func (f Files) RemoveTree(ctx context.Context, path string) error {
	return f.c.do(ctx, http.MethodDelete, f.route("", path, map[string]any{"recursive": true}), nil)
}

// Pack is [tarutil.Pack] on the guest's files. The guest is untrusted, so read the archive with a
// validating reader, such as [tarutil.Unpack].
func (f Files) Pack(ctx context.Context, dst io.Writer, path, as string) (tarutil.Summary, error) {
	return f.c.download(ctx, f.route("/tree", path, map[string]any{"as": as, "summary": true}), dst)
}

// Unpack is [tarutil.Unpack] on the guest's files.
func (f Files) Unpack(ctx context.Context, src io.Reader, dir, only string) (tarutil.Summary, error) {
	return upload[tarutil.Summary](ctx, f.c, f.route("/tree", dir, map[string]any{"only": only}), src)
}

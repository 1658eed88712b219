package api

import (
	"context"
	"encoding/json"
	"errors"
	"io"
	"mime/multipart"
	"net/http"
	"strconv"
	"time"

	"wsfs/client"
	"wsfs/sandbox"
	"wsfs/sandbox/model"
	"wsfs/tarutil"
)

// GuestPath is a file in a sandbox, and who reaches for it.
type GuestPath struct {
	Named
	Path string `query:"path" required:"true" doc:"Any bytes but NUL; a relative path starts where commands do"`
	User string `query:"user" doc:"NAME or UID, with or without :GROUP; the sandbox's user by default"`
}

// FileMode is the mode to give a file.
type FileMode struct {
	Mode string `query:"mode" pattern:"^0?[0-7]{1,4}$" patternDescription:"an octal mode, such as 644" doc:"In octal"`
}

func (m FileMode) bits() *uint32 {
	bits, err := strconv.ParseUint(m.Mode, 8, 32)
	if err != nil {
		return nil
	}
	return new(uint32(bits))
}

// Summarized lets a caller learn why a download has failed halfway.
type Summarized struct {
	Summary bool `query:"summary" doc:"Reply with multipart/mixed: the bytes, then JSON with a summary or an error"`
}

func (s *server) files(p GuestPath) sandbox.Files { return s.Manager.Files(p.Name, p.User) }

func (s *server) fileRoutes() {
	const files = "/sandboxes/{name}/files"
	byteStream(s, operation("download-file", http.MethodGet, files, "Read a file"), s.readFile)
	register(s, takesBytes(operation("upload-file", http.MethodPut, files, "Write a file")), jsonReply(s.writeFile))
	action(s, operation("remove-file", http.MethodDelete, files, "Remove a file or a directory"), s.removeFile)
	route(s, "stat-file", http.MethodGet, files+"/stat", "Describe a file", s.statFile)
	route(s, "list-directory", http.MethodGet, files+"/list", "List a directory", s.listDirectory)
	action(s, operation("make-directory", http.MethodPost, files+"/mkdir", "Make a directory"), s.makeDirectory)
	byteStream(s, operation("download-tree", http.MethodGet, files+"/tree", "Read a tree as a tar archive"), s.readTree)
	register(s, takesBytes(operation("upload-tree", http.MethodPut, files+"/tree", "Add an archive's members to a directory")), jsonReply(s.writeTree))
}

// sendFile replies with what produce writes.
func (s *server) sendFile(ctx context.Context, out *download, how Summarized, produce func(io.Writer) (tarutil.Summary, error)) error {
	dst, parts := io.Writer(out), multipart.NewWriter(out)
	if how.Summary {
		dst, out.kind = &lazyPart{parts: parts, kind: binaryType}, "multipart/mixed; boundary="+parts.Boundary()
	}
	summary, err := produce(dst)
	if err == nil {
		_, err = dst.Write(nil) // an empty file begins the reply too
	}
	if !how.Summary || !out.begun || err != nil && ctx.Err() != nil {
		return err
	}
	end := client.ArchiveEnd{Summary: summary}
	if err != nil {
		end = client.ArchiveEnd{Error: (*client.Error)(s.translate("download-file", err))}
	}
	return errors.Join(json.NewEncoder(&lazyPart{parts: parts, kind: "application/json"}).Encode(end), parts.Close())
}

type readFileInput struct {
	GuestPath
	Summarized
	Offset int64 `query:"offset" minimum:"0"`
	Length int64 `query:"length" minimum:"0" doc:"At most so many bytes; 0 is all the rest"`
}

func (s *server) readFile(ctx context.Context, in *readFileInput, out *download) error {
	return s.sendFile(ctx, out, in.Summarized, func(dst io.Writer) (tarutil.Summary, error) {
		return tarutil.Summary{}, s.files(in.GuestPath).Read(ctx, in.Path, dst, model.FileRange{Offset: in.Offset, Length: in.Length})
	})
}

// fileBody blames a body that breaks off on its sender.
type fileBody struct{ io.Reader }

func (b fileBody) Read(p []byte) (int, error) {
	n, err := b.Reader.Read(p)
	if err != nil && !errors.Is(err, io.EOF) {
		return n, newProblem(client.CodeInvalid, "the request was cut short: %v", err)
	}
	return n, err
}

type writeFileInput struct {
	GuestPath
	FileMode
	Upload
	ModTime   time.Time `query:"mod_time"`
	NoParents bool      `query:"no_parents" doc:"Fail where a missing directory would be made"`
	IfSHA256  string    `query:"if_sha256" pattern:"^[0-9a-fA-F]{64}$" patternDescription:"64 hex digits" doc:"Fail with busy unless the content has this hash; such writes take turns"`
}

func (s *server) writeFile(ctx context.Context, in *writeFileInput) (client.FileInfo, error) {
	opts := model.WriteFileOptions{Mode: in.bits(), ModTime: in.ModTime, NoParents: in.NoParents, IfSHA256: in.IfSHA256}
	result, err := s.files(in.GuestPath).Write(ctx, in.Path, fileBody{in.reader()}, opts)
	return toFileInfo(result), err
}

type removeFileInput struct {
	GuestPath
	Recursive bool `query:"recursive" doc:"Also remove what a directory holds"`
}

func (s *server) removeFile(ctx context.Context, in *removeFileInput) error {
	return s.files(in.GuestPath).Remove(ctx, in.Path, in.Recursive)
}

type statFileInput struct {
	GuestPath
	NoFollow  bool `query:"no_follow" doc:"Describe a symbolic link itself"`
	MissingOK bool `query:"missing_ok" doc:"Give the type missing and the resolved path, in place of file_not_found"`
}

func (s *server) statFile(ctx context.Context, in *statFileInput) (client.FileInfo, error) {
	result, err := s.files(in.GuestPath).Stat(ctx, in.Path, model.StatOptions{NoFollow: in.NoFollow, MissingOK: in.MissingOK})
	return toFileInfo(result), err
}

type listDirectoryInput struct {
	GuestPath
	Cursor string `query:"cursor" doc:"The next of the page before"`
	Limit  int    `query:"limit" minimum:"1" maximum:"1000" default:"1000"`
}

func (s *server) listDirectory(ctx context.Context, in *listDirectoryInput) (client.FilePage, error) {
	result, err := s.files(in.GuestPath).List(ctx, in.Path, in.Cursor, in.Limit)
	return client.FilePage{Entries: convert(result.Entries, toFileInfo), Next: result.Next}, err
}

type makeDirectoryInput struct {
	GuestPath
	FileMode
	Parents bool `query:"parents" doc:"Make missing parents too, and accept a directory that exists"`
}

func (s *server) makeDirectory(ctx context.Context, in *makeDirectoryInput) error {
	return s.files(in.GuestPath).Mkdir(ctx, in.Path, model.MkdirOptions{Mode: in.bits(), Parents: in.Parents})
}

type readTreeInput struct {
	GuestPath
	Summarized
	As string `query:"as" default:"." doc:"Its name in the archive, or . for what a directory holds"`
}

func (s *server) readTree(ctx context.Context, in *readTreeInput, out *download) error {
	return s.sendFile(ctx, out, in.Summarized, func(dst io.Writer) (tarutil.Summary, error) {
		return s.files(in.GuestPath).Pack(ctx, dst, in.Path, in.As)
	})
}

type writeTreeInput struct {
	GuestPath
	Upload
	Only string `query:"only" default:"." doc:"Refuse members other than this name and what is beneath it"`
}

func (s *server) writeTree(ctx context.Context, in *writeTreeInput) (tarutil.Summary, error) {
	return s.files(in.GuestPath).Unpack(ctx, fileBody{in.reader()}, in.Path, in.Only)
}

package e2b

import (
	"cmp"
	"errors"
	"fmt"
	"io"
	"maps"
	"mime"
	"mime/multipart"
	"net/http"
	"path"
	"strconv"
	"strings"

	"github.com/klauspost/compress/gzip"

	"wsfs/internal/base/errcode"
	"wsfs/sandbox/model"
)

const (
	binaryType     = "application/octet-stream"
	metadataHeader = "x-metadata-"

	// maxUploadFiles bounds the files of one request, and so its reply.
	maxUploadFiles = 10_000
)

var transferRoutes = []route{
	{pattern: "GET /files", action: "download-file", scope: guest, signed: true, serve: withFileStatus(downloadFile)},
	{pattern: "POST /files", action: "upload-file", scope: guest, signed: true, body: upload, serve: withFileStatus(uploadFiles)},
}

// withFileStatus gives the failures that concern the type of a file the status that the SDKs know.
func withFileStatus(serve func(*call) error) func(*call) error {
	return func(c *call) error {
		switch err := serve(c); errcode.Of(err) {
		case errcode.IsDirectory, errcode.NotDirectory, errcode.SpecialFile, errcode.FileExists:
			return withStatus(http.StatusBadRequest, err)
		default:
			return err
		}
	}
}

func downloadFile(c *call) error {
	query := c.r.URL.Query()
	name := query.Get("path")
	files := c.filesFor(query.Get("username"), name)
	out := &download{w: c.w, status: http.StatusOK, header: http.Header{
		"Content-Type":        {downloadType(name)},
		"Content-Disposition": {mime.FormatMediaType("attachment", map[string]string{"filename": path.Base(name)})},
		"Accept-Ranges":       {"bytes"},
		"Vary":                {"Accept-Encoding"},
	}}
	var part model.FileRange
	// No reply has a validator, so an If-Range never holds.
	if asked := c.r.Header.Get("Range"); asked != "" && c.r.Header.Get("If-Range") == "" {
		e, err := files.Stat(c.ctx, name)
		if err == nil && e.Type == model.TypeSymlink {
			e, err = files.Stat(c.ctx, e.Target)
		}
		if err != nil {
			return err
		}
		// A kernel's file has no size, and the read refuses the other types.
		if found, ok := parseRange(asked, e.Size); ok && e.Size > 0 && e.Type == model.TypeFile {
			if part = found; part.Length == 0 {
				c.w.Header().Set("Content-Range", fmt.Sprintf("bytes */%d", e.Size))
				return withStatus(http.StatusRequestedRangeNotSatisfiable, errcode.Errorf(errcode.Invalid, "the range lies outside the file's %d bytes", e.Size))
			}
			out.status = http.StatusPartialContent
			out.header.Set("Content-Range", fmt.Sprintf("bytes %d-%d/%d", part.Offset, part.Offset+part.Length-1, e.Size))
			out.header.Set("Content-Length", strconv.FormatInt(part.Length, 10))
		}
	}
	dst := io.Writer(out)
	if c.r.Method == http.MethodHead {
		dst, part.Length = io.Discard, 1
	} else {
		out.compress = out.status == http.StatusOK && acceptsGzip(c.r.Header.Get("Accept-Encoding"))
	}
	if err := files.Read(c.ctx, name, dst, part); err != nil {
		return err
	}
	return out.end()
}

// downloadType returns a file's type by its name, but never that of a script or a style sheet. The
// console shares this origin, and its page may load any of those from there.
func downloadType(name string) string {
	kind := mime.TypeByExtension(path.Ext(name))
	if kind == "" || strings.Contains(kind, "script") || strings.HasPrefix(kind, "text/css") {
		return binaryType
	}
	return kind
}

// parseRange returns the part of a file that a Range header asks for, which is empty if it lies outside. It
// reports false for a header that is malformed or has several ranges, to which the whole file is the answer.
func parseRange(header string, size int64) (part model.FileRange, ok bool) {
	header, inBytes := strings.CutPrefix(header, "bytes=")
	from, to, hasDash := strings.Cut(header, "-")
	first, badFirst := strconv.ParseUint(from, 10, 63)
	last, badLast := strconv.ParseUint(to, 10, 63)
	switch {
	case !inBytes || !hasDash:
	case from == "" && badLast == nil:
		length := min(int64(last), size)
		return model.FileRange{Offset: size - length, Length: length}, true
	case badFirst == nil && to == "":
		return model.FileRange{Offset: int64(first), Length: max(0, size-int64(first))}, true
	case badFirst == nil && badLast == nil && first <= last:
		return model.FileRange{Offset: int64(first), Length: max(0, min(int64(last), size-1)+1-int64(first))}, true
	}
	return part, false
}

func acceptsGzip(header string) bool {
	for choice := range strings.SplitSeq(header, ",") {
		if coding, params, _ := mime.ParseMediaType(choice); coding == "gzip" {
			weight, _ := strconv.ParseFloat(cmp.Or(params["q"], "1"), 64)
			return weight > 0
		}
	}
	return false
}

// download is a reply that begins with its first byte, so that a failure before that has none of its headers.
type download struct {
	w        *reply
	status   int
	header   http.Header
	compress bool

	zipped *gzip.Writer
}

func (d *download) Write(b []byte) (int, error) {
	if !d.w.begun {
		if d.compress {
			d.header.Set("Content-Encoding", "gzip")
			d.zipped, _ = gzip.NewWriterLevel(d.w, gzip.BestSpeed) // the level is valid
		}
		d.begin()
	}
	if d.zipped != nil {
		return d.zipped.Write(b)
	}
	return d.w.Write(b)
}

func (d *download) begin() {
	maps.Copy(d.w.Header(), d.header)
	d.w.WriteHeader(d.status)
}

func (d *download) end() error {
	if d.zipped != nil {
		return d.zipped.Close()
	} else if !d.w.begun {
		d.begin()
	}
	return nil
}

// sentBody blames a body that cannot be read on its sender.
type sentBody struct{ io.Reader }

func (b sentBody) Read(p []byte) (int, error) {
	n, err := b.Reader.Read(p)
	if err != nil && !errors.Is(err, io.EOF) {
		return n, unreadable(err)
	}
	return n, err
}

func unreadable(err error) error {
	return errcode.Errorf(errcode.Invalid, "the request's body is cut short or malformed: %.200v", err.Error())
}

type writtenFile struct {
	Name     string            `json:"name"`
	Type     string            `json:"type"`
	Path     string            `json:"path"`
	Metadata map[string]string `json:"metadata,omitempty"`
}

func uploadFiles(c *call) error {
	query := c.r.URL.Query()
	files := c.filesFor(query.Get("username"), query.Get("path"))
	metadata, err := metadataOf(c.r.Header)
	if err != nil {
		return err
	}
	var written []writtenFile
	err = c.eachUpload(query.Get("path"), func(name string, content io.Reader) error {
		if len(written) == maxUploadFiles {
			return errcode.Errorf(errcode.Invalid, "a request has at most %d files; those before %.300q are written", maxUploadFiles, name)
		} else if len(written) == 0 {
			c.entry.Target = name
		} else {
			c.entry.Target = fmt.Sprintf("%s and %d more", written[0].Path, len(written))
		}
		name, err := files.Write(c.ctx, name, sentBody{content}, metadata)
		written = append(written, writtenFile{path.Base(name), "file", name, metadata})
		return err
	})
	if err != nil {
		return err
	} else if len(written) == 0 {
		return errcode.Errorf(errcode.Invalid, `the form has no part named "file"`)
	}
	return c.send(http.StatusOK, written)
}

// eachUpload passes each file of the request to write. Given a name, which may be signed, it has only that one.
func (c *call) eachUpload(name string, write func(name string, content io.Reader) error) (err error) {
	body := io.Reader(c.upload)
	switch coding := c.r.Header.Get("Content-Encoding"); strings.ToLower(coding) {
	case "", "identity":
	case "gzip":
		if body, err = gzip.NewReader(body); err != nil {
			return unreadable(err)
		}
	default:
		return errcode.Errorf(errcode.Invalid, "snapd does not support the Content-Encoding %.50q; use gzip", coding)
	}
	kind, params, _ := mime.ParseMediaType(c.r.Header.Get("Content-Type"))
	if kind == binaryType {
		return write(name, body)
	} else if kind != "multipart/form-data" {
		return errcode.Errorf(errcode.Invalid, "an upload's Content-Type is multipart/form-data or %s", binaryType)
	}
	for parts, first := multipart.NewReader(body, params["boundary"]), true; ; {
		part, err := parts.NextRawPart()
		if err == io.EOF { //nolint:errorlint // it wraps one for a body that is cut short
			_, err = io.Copy(io.Discard, sentBody{body})
			return err
		} else if err != nil {
			return unreadable(err)
		}
		// FileName would drop the directories.
		_, disposition, _ := mime.ParseMediaType(part.Header.Get("Content-Disposition"))
		if disposition["name"] != "file" {
			continue
		} else if name != "" && !first {
			return errcode.Errorf(errcode.Invalid, "with a path in its URL, an upload has one file; the first is written")
		} else if err := write(cmp.Or(name, disposition["filename"]), part); err != nil {
			return err
		}
		first = false
	}
}

func metadataOf(header http.Header) (map[string]string, error) {
	metadata := map[string]string{}
	for name, values := range header {
		if key, ok := strings.CutPrefix(strings.ToLower(name), metadataHeader); ok {
			if strings.ContainsFunc(values[0], func(r rune) bool { return r < ' ' || r > '~' }) {
				return nil, errcode.Errorf(errcode.Invalid, "the value of the metadata %.100q is not printable ASCII", key)
			}
			metadata[key] = values[0]
		}
	}
	return metadata, nil
}

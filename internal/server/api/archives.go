package api

import (
	"context"
	"encoding/json"
	"errors"
	"fmt"
	"io"
	"mime/multipart"
	"net/http"
	"net/textproto"
	"slices"
	"strings"

	"github.com/danielgtaylor/huma/v2"

	"wsfs/client"
	"wsfs/internal/storage/objstore"
	"wsfs/internal/storage/s3io"
	"wsfs/internal/workspace/vfs"
	"wsfs/sandbox/policy"
	"wsfs/snapshot"
	"wsfs/tarutil"
)

// Limits are the bounds on an archive. Zero means the default.
type Limits struct {
	MaxBytes      int64 `query:"max_bytes" minimum:"0" doc:"Of all files' data together"`
	MaxMembers    int64 `query:"max_members" minimum:"0"`
	MaxDepth      int   `query:"max_depth" minimum:"0" doc:"Components of a path"`
	MaxNameLength int   `query:"max_name_length" minimum:"0" doc:"Bytes of a path"`
}

func (l Limits) limits() tarutil.Limits {
	return tarutil.Limits{Bytes: l.MaxBytes, Members: l.MaxMembers, Depth: l.MaxDepth, NameLength: l.MaxNameLength}
}

// Persisting is what both ways to persist take.
type Persisting struct {
	Named
	Limits
	Compression string   `query:"compression" enum:"zstd,gzip,none" doc:"By default as the key's name says, else zstd, or none if portable"`
	Portable    bool     `query:"portable" doc:"Write only what the strictest readers accept, and report the rest"`
	Roots       []string `query:"root,explode" doc:"With portable, links beneath these become relative; /workspace by default"`
	Exclude     []string `query:"exclude,explode" doc:"gitignore patterns to leave out; fewer than 10,000, in a request of up to 256 KiB"`
	Skip        []string `query:"skip,explode" doc:"Exact paths to leave out"`

	ExcludeFrom    string `query:"exclude_from" doc:"The content of a file of gitignore patterns, which come before those of exclude"`
	KeepUnfinished bool   `query:"keep_unfinished" doc:"Also archive the temporary files of a killed hydrate, persist or copy"`
}

// Resolve implements huma.Resolver. It drops empty values, as in "?exclude=".
func (p *Persisting) Resolve(huma.Context) []error {
	for _, list := range []*[]string{&p.Roots, &p.Exclude, &p.Skip} {
		*list = slices.DeleteFunc(*list, func(value string) bool { return value == "" })
	}
	return nil
}

func (p Persisting) options() (snapshot.PersistOptions, error) {
	fromFile, err := tarutil.ReadExcludes(strings.NewReader(p.ExcludeFrom))
	if err != nil {
		return snapshot.PersistOptions{}, newProblem(client.CodeInvalid, "exclude_from: %v", err)
	}
	if len(p.Roots) == 0 {
		p.Roots = []string{"/workspace"}
	}
	return snapshot.PersistOptions{WriteOptions: tarutil.WriteOptions{
		Compression: tarutil.Compression(p.Compression), Portable: p.Portable, Roots: p.Roots,
		Exclude: append(fromFile, p.Exclude...), Skip: p.Skip, KeepUnfinished: p.KeepUnfinished, Limits: p.limits(),
	}}, nil
}

// Hydrating is what both ways to hydrate take.
type Hydrating struct {
	Named
	Limits
	Merge           bool   `query:"merge" doc:"Keep what the archive does not name"`
	Strict          bool   `query:"strict" doc:"Also refuse symbolic links that lead out of the root"`
	SHA256          string `query:"sha256" doc:"The digest that the archive must have, in hex"`
	StripComponents int    `query:"strip_components" minimum:"0"`
	Owner           string `query:"owner" pattern:"^[0-9]{1,9}:[0-9]{1,9}$" doc:"UID:GID to own every member"`
	Adopt           bool   `query:"adopt" doc:"Give the members to the owner of the workspace's root, unless the archive replaces that"`

	AllowEmpty        bool `query:"allow_empty" doc:"Let an archive with nothing in it replace a tree"`
	AllowUnterminated bool `query:"allow_unterminated" doc:"Accept an archive without its end marker, though it may be cut short"`
}

func (h Hydrating) options() snapshot.HydrateOptions {
	opts := snapshot.HydrateOptions{Merge: h.Merge, Adopt: h.Adopt, ReadOptions: tarutil.ReadOptions{
		Limits: h.limits(), Strict: h.Strict, SHA256: h.SHA256, StripComponents: h.StripComponents,
		AllowEmpty: h.AllowEmpty, AllowUnterminated: h.AllowUnterminated,
	}}
	var owner vfs.Owner
	if _, err := fmt.Sscanf(h.Owner, "%d:%d", &owner.UID, &owner.GID); err == nil {
		opts.Owner = &owner
	}
	return opts
}

// Remote is an archive that the daemon reaches with its own keys.
type Remote struct {
	URL string `query:"url" required:"true" doc:"s3://BUCKET/KEY, outside the store"`
}

// check keeps callers from the host's files and from the store's own objects.
func (r Remote) check(n Namespace, readOnly bool) error {
	if !objstore.IsS3URL(r.URL) {
		return newProblem(client.CodeInvalid, "the daemon reaches only s3://BUCKET/KEY; stream any other archive in the request or reply")
	}
	if s3io.InsideStore(r.URL, n.Store.Config().Store) {
		return newProblem(client.CodeForbidden, "%q lies inside the store; choose a key outside its prefix", r.URL)
	}
	return n.Manager.Policy().MayUse(policy.Bucket{URL: r.URL, ReadOnly: readOnly})
}

// trees is sandboxes or workspaces, as things to persist and hydrate by name.
type trees struct {
	*server
	persist func(context.Context, string, io.Writer, snapshot.PersistOptions) (tarutil.Summary, error)
	hydrate func(context.Context, string, io.Reader, snapshot.HydrateOptions) (client.Hydrated, error)
}

func (s *server) archiveRoutes() {
	trees{
		s,
		s.Manager.Persist,
		func(ctx context.Context, name string, src io.Reader, opts snapshot.HydrateOptions) (client.Hydrated, error) {
			result, err := s.Manager.Hydrate(ctx, name, src, opts)
			return toHydrated(result), err
		},
	}.routes("sandbox", "/sandboxes/{name}")
	trees{
		s,
		func(ctx context.Context, spec string, dst io.Writer, opts snapshot.PersistOptions) (tarutil.Summary, error) {
			return snapshot.Persist(ctx, s.workspaces(), spec, dst, opts)
		},
		func(ctx context.Context, name string, src io.Reader, opts snapshot.HydrateOptions) (client.Hydrated, error) {
			result, err := snapshot.Hydrate(ctx, s.workspaces(), name, src, opts)
			return client.Hydrated{Summary: result.Summary, Created: result.Created, Kept: result.Kept}, err
		},
	}.routes("workspace", "/workspaces/{name}")
}

func (t trees) routes(noun, path string) {
	byteStream(t.server, operation("download-"+noun, http.MethodGet, path+"/archive", "Persist into the reply"), t.download)
	route(t.server, "persist-"+noun, http.MethodPost, path+"/persist", "Persist to an S3 key", t.persistTo)
	register(t.server, takesBytes(operation("upload-"+noun, http.MethodPut, path+"/archive", "Hydrate from the request")), jsonReply(t.upload))
	route(t.server, "hydrate-"+noun, http.MethodPost, path+"/hydrate", "Hydrate from an S3 key", t.hydrateFrom)
}

type downloadInput struct {
	Persisting
	Summary bool `query:"summary" doc:"Reply with multipart/mixed: the archive, then JSON with its summary or an error"`
}

func (t trees) download(ctx context.Context, in *downloadInput, out *download) error {
	opts, err := in.options()
	if err != nil {
		return err
	}
	if !in.Summary {
		_, err := t.persist(ctx, in.Name, out, opts)
		return err
	}
	parts := multipart.NewWriter(out)
	out.kind = "multipart/mixed; boundary=" + parts.Boundary()
	summary, err := t.persist(ctx, in.Name, &lazyPart{parts: parts, kind: binaryType}, opts)
	end := client.ArchiveEnd{Summary: summary}
	if err != nil && !out.begun {
		return err
	} else if err != nil {
		end = client.ArchiveEnd{Error: (*client.Error)(t.translate("download", err))}
	}
	return errors.Join(json.NewEncoder(&lazyPart{parts: parts, kind: "application/json"}).Encode(end), parts.Close())
}

// lazyPart begins with its first byte, so that until then a reply can be an error.
type lazyPart struct {
	parts *multipart.Writer
	kind  string
	body  io.Writer
}

func (p *lazyPart) Write(b []byte) (_ int, err error) {
	if p.body == nil {
		if p.body, err = p.parts.CreatePart(textproto.MIMEHeader{"Content-Type": {p.kind}}); err != nil {
			return 0, err
		}
	}
	return p.body.Write(b)
}

type persistInput struct {
	Persisting
	Remote
}

func (t trees) persistTo(ctx context.Context, in *persistInput) (summary tarutil.Summary, err error) {
	if err := in.check(t.Namespace, false); err != nil {
		return summary, err
	}
	opts, err := in.options()
	if err != nil {
		return summary, err
	}
	if opts.Compression == "" {
		if opts.Compression, err = tarutil.CompressionForName(in.URL); err != nil {
			return summary, newProblem(client.CodeInvalid, "%v", err)
		}
	}
	dst, err := s3io.Create(ctx, in.URL, t.Store.Config().Store, s3io.NotesIn(t.Store.Config().StateDir, t.Store))
	if err != nil {
		return summary, err
	}
	if summary, err = t.persist(ctx, in.Name, dst, opts); err != nil {
		return summary, errors.Join(err, dst.Abort())
	}
	return summary, dst.Commit()
}

type uploadInput struct {
	Hydrating
	Upload
}

func (t trees) upload(ctx context.Context, in *uploadInput) (client.Hydrated, error) {
	src := in.reader()
	defer src.finish()
	return t.hydrate(ctx, in.Name, src, in.options())
}

type hydrateInput struct {
	Hydrating
	Remote
}

func (t trees) hydrateFrom(ctx context.Context, in *hydrateInput) (client.Hydrated, error) {
	cfg := t.Store.Config().Store
	if err := in.check(t.Namespace, true); err != nil {
		return client.Hydrated{}, err
	}
	src, _, err := s3io.Open(ctx, in.URL, cfg)
	if err != nil {
		return client.Hydrated{}, missingIsNotFound(err)
	}
	defer src.Close()
	return t.hydrate(ctx, in.Name, src, in.options())
}

package client

import (
	"context"
	"fmt"
	"io"
	"net/http"
	"net/url"

	"wsfs/tarutil"
)

// Tree identifies the workspace that an archive is written from or extracted into.
type Tree struct{ collection, name string }

// OfSandbox is the workspace of a sandbox in any state.
func OfSandbox(name string) Tree { return Tree{"sandboxes", name} }

// OfWorkspace is a workspace, or for persisting also WORKSPACE@SNAPSHOT.
func OfWorkspace(spec string) Tree { return Tree{"workspaces", spec} }

// PersistOptions configures Persist. Without Roots, a portable archive assumes that the tree is at
// /workspace. [tarutil.ReadExcludes] reads a file of patterns.
type PersistOptions = tarutil.WriteOptions

// HydrateOptions configures Hydrate. The zero value is ready to use.
type HydrateOptions struct {
	tarutil.ReadOptions
	// Merge keeps existing files that are not in the archive.
	Merge bool
	// Owner, as UID:GID, becomes the owner of every member.
	Owner string
	// Adopt gives every member the same owner as the workspace's root directory, unless the archive
	// replaces that directory.
	Adopt bool
}

// Hydrated is the result of Hydrate.
type Hydrated struct {
	tarutil.Summary
	Created bool   `json:"created" doc:"The workspace was new"`
	Kept    string `json:"kept,omitempty" doc:"The snapshot, or the workspace, that keeps the replaced files"`

	KeptIsWorkspace bool `json:"kept_is_workspace,omitempty" doc:"Kept names a new workspace, as it does for a sandbox's private one"`
}

// query encodes query parameters, leaving out zero values.
func query(values map[string]any) url.Values {
	q := url.Values{}
	for name, value := range values {
		switch v := value.(type) {
		case []string:
			q[name] = v
		case string:
			if v != "" {
				q.Set(name, v)
			}
		default:
			if text := fmt.Sprint(v); text != "0" && text != "false" {
				q.Set(name, text)
			}
		}
	}
	return q
}

func archiveQuery(l tarutil.Limits, values map[string]any) url.Values {
	values["max_bytes"], values["max_members"] = l.Bytes, l.Members
	values["max_depth"], values["max_name_length"] = l.Depth, l.NameLength
	return query(values)
}

func persistQuery(o PersistOptions, name string, value any) string {
	return "?" + archiveQuery(o.Limits, map[string]any{
		"compression": string(o.Compression), "portable": o.Portable, "root": o.Roots, "exclude": o.Exclude, "skip": o.Skip,
		"keep_unfinished": o.KeepUnfinished, name: value,
	}).Encode()
}

func hydrateQuery(o HydrateOptions, s3URL string) string {
	return "?" + archiveQuery(o.Limits, map[string]any{
		"strict": o.Strict, "sha256": o.SHA256, "strip_components": o.StripComponents,
		"allow_empty": o.AllowEmpty, "allow_unterminated": o.AllowUnterminated,
		"merge": o.Merge, "owner": o.Owner, "adopt": o.Adopt, "url": s3URL,
	}).Encode()
}

// Persist writes an archive of one point in time to dst. After an error, dst has an incomplete
// archive.
func (c *Client) Persist(ctx context.Context, from Tree, dst io.Writer, opts PersistOptions) (tarutil.Summary, error) {
	return c.download(ctx, route(from.collection, from.name, "archive")+persistQuery(opts, "summary", true), dst)
}

// PersistTo makes the daemon write an archive to s3://BUCKET/KEY, with its own credentials.
func (c *Client) PersistTo(ctx context.Context, from Tree, s3URL string, opts PersistOptions) (tarutil.Summary, error) {
	return call[tarutil.Summary](ctx, c, http.MethodPost, route(from.collection, from.name, "persist")+persistQuery(opts, "url", s3URL), nil)
}

// Hydrate makes a workspace match an archive, and creates the workspace if it does not exist. An
// invalid archive changes nothing, and fails with CodeUnsafeTar.
func (c *Client) Hydrate(ctx context.Context, into Tree, src io.Reader, opts HydrateOptions) (Hydrated, error) {
	return call[Hydrated](ctx, c, http.MethodPut, route(into.collection, into.name, "archive")+hydrateQuery(opts, ""), src)
}

// HydrateFrom is Hydrate from s3://BUCKET/KEY, which the daemon reads with its own credentials.
func (c *Client) HydrateFrom(ctx context.Context, into Tree, s3URL string, opts HydrateOptions) (Hydrated, error) {
	return call[Hydrated](ctx, c, http.MethodPost, route(into.collection, into.name, "hydrate")+hydrateQuery(opts, s3URL), nil)
}

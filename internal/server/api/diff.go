package api

import (
	"context"

	"github.com/danielgtaylor/huma/v2"

	"wsfs/client"
	"wsfs/internal/base/rawname"
	"wsfs/snapshot"
)

// PathQuery narrows a call to some files.
type PathQuery struct {
	Paths []string `query:"path,explode" doc:"Only these paths, and all beneath them"`
}

// Resolve implements huma.Resolver. It keeps an empty path, to be refused, which huma takes for none.
func (q *PathQuery) Resolve(ctx huma.Context) []error {
	address := ctx.URL()
	q.Paths = address.Query()["path"]
	return nil
}

// DiffQuery has the options of a route that compares two trees.
type DiffQuery struct {
	PathQuery
	Exclude []string `query:"exclude,explode" doc:"gitignore patterns to leave out"`
	Patch   bool     `query:"patch" doc:"Compare file by file, and give each one's part of a patch for git"`
	Stat    bool     `query:"stat" doc:"Compare file by file, and only count lines"`
	Limit   int      `query:"limit" minimum:"0" doc:"Stop after so many changes; 0 is all"`
}

func (q DiffQuery) options() snapshot.DiffOptions {
	return snapshot.DiffOptions{Paths: q.Paths, Exclude: q.Exclude, Patch: q.Patch, Stat: q.Stat, Limit: q.Limit}
}

type diffInput struct {
	Named
	To string `query:"to" required:"true" doc:"WORKSPACE or WORKSPACE@SNAPSHOT"`
	DiffQuery
}

func (s *server) diff(ctx context.Context, in *diffInput, send func(client.Change) error) error {
	return snapshot.Compare(ctx, s.workspaces(), in.Name, in.To, in.options(), func(c snapshot.Change) error { return send(changeOf(c)) })
}

func changeOf(c snapshot.Change) client.Change {
	return client.Change{
		Path: c.Path, Kind: c.Kind, Type: c.Type, From: c.From, Fields: c.Fields,
		Additions: c.Additions, Deletions: c.Deletions, Omitted: c.Omitted, Patch: c.Patch,
		RawPath: rawname.Bytes(c.Path), RawFrom: rawname.Bytes(c.From), RawPatch: rawname.Bytes(c.Patch),
	}
}

type logInput struct {
	Named
	PathQuery
}

package e2b

import (
	"net/url"
	"slices"
	"strings"
	"time"

	"wsfs/internal/base/errcode"
	"wsfs/sandbox/build"
	"wsfs/sandbox/model"
)

var listRoutes = []route{{pattern: "GET /v2/sandboxes", action: "list-sandboxes", serve: listSandboxes}}

func listSandboxes(c *call) error {
	query, err := c.queryWith("state", "metadata", "template", "startedAfter", "order", "limit", "nextToken")
	if err != nil {
		return err
	}
	filter, err := parseSandboxFilter(query)
	if err != nil {
		return err
	}
	order := query.Get("order")
	if order != "" && order != "asc" && order != "desc" {
		return errcode.Errorf(errcode.Invalid, "order is asc or desc")
	}
	all, err := c.manager.List(c.ctx)
	if err != nil {
		return err
	}
	var found []sandboxInfo
	for _, box := range all {
		if info := infoOf(box); box.State != model.Removing && box.State != model.Unreadable && box.Labels[build.Label] == "" && filter.takes(info) {
			found = append(found, info)
		}
	}
	return sendPage(c, found, func(info sandboxInfo) string { return byTime(info.StartedAt, info.SandboxID) }, order != "asc")
}

// byTime returns a key for sendPage.
func byTime(t time.Time, id string) string { return t.UTC().Format("20060102150405.000000000") + id }

// queryWith returns the query. It refuses all other parameters, so that no filter is ignored.
func (c *call) queryWith(known ...string) (url.Values, error) {
	query, err := url.ParseQuery(c.r.URL.RawQuery)
	if err != nil {
		return nil, errcode.Errorf(errcode.Invalid, "the query cannot be read: %.200v", err.Error())
	}
	for name := range query {
		if !slices.Contains(known, name) {
			return nil, errcode.Errorf(errcode.Invalid, "snapd does not support the parameter %.100q", name)
		}
	}
	return query, nil
}

// sandboxFilter takes every sandbox if it is zero.
type sandboxFilter struct {
	states   []string
	metadata map[string]string
	template string
	after    time.Time
}

func parseSandboxFilter(query url.Values) (f sandboxFilter, err error) {
	f.template = query.Get("template")
	f.states = strings.FieldsFunc(strings.Join(query["state"], ","), func(r rune) bool { return r == ',' })
	if slices.ContainsFunc(f.states, func(state string) bool { return state != "running" && state != "paused" }) {
		return f, errcode.Errorf(errcode.Invalid, "a state is running or paused")
	}
	if after := query.Get("startedAfter"); after != "" {
		if f.after, err = time.Parse(time.RFC3339, after); err != nil {
			return f, errcode.Errorf(errcode.Invalid, "startedAfter is a time in RFC 3339")
		}
	}
	f.metadata, err = parseMetadata(query.Get("metadata"))
	return f, err
}

// parseMetadata reads a query whose keys and values were escaped once before.
func parseMetadata(text string) (map[string]string, error) {
	wrong := errcode.Errorf(errcode.Invalid, "metadata is KEY=VALUE&..., with each key once, and both escaped twice")
	pairs, err := url.ParseQuery(text)
	if err != nil {
		return nil, wrong
	}
	metadata := map[string]string{}
	for escaped, values := range pairs {
		key, keyErr := url.PathUnescape(escaped)
		value, valueErr := url.PathUnescape(values[0])
		if _, twice := metadata[key]; twice || len(values) > 1 || keyErr != nil || valueErr != nil {
			return nil, wrong
		}
		metadata[key] = value
	}
	return metadata, nil
}

func (f sandboxFilter) takes(info sandboxInfo) bool {
	for key, want := range f.metadata {
		if got, ok := info.Metadata[key]; !ok || got != want {
			return false
		}
	}
	return (len(f.states) == 0 || slices.Contains(f.states, info.State)) && !info.StartedAt.Before(f.after) &&
		(f.template == "" || f.template == info.TemplateID || f.template == info.Alias)
}

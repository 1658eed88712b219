package e2b

import (
	"cmp"
	"fmt"
	"maps"
	"net/http"
	"slices"
	"strings"
	"time"

	"wsfs/internal/base/errcode"
)

var templateRoutes = []route{
	{pattern: "GET /v2/templates", action: "list-templates", serve: listTemplates},
	{pattern: "GET /v2/templates/{template}", action: "get-template", serve: getTemplate},
	{pattern: "DELETE /templates/{template}", action: "delete-template", serve: deleteTemplate},
	{pattern: "POST /templates/tags", action: "tag-template", serve: tagTemplate},
	{pattern: "DELETE /templates/tags", action: "untag-template", serve: untagTemplate},
	// Patterns of their own would all match /templates/aliases/tags.
	{pattern: "GET /templates/{template}/{part}", action: "get-template", serve: func(c *call) error {
		switch part := c.r.PathValue("part"); {
		case c.r.PathValue("template") == "aliases":
			return findAlias(c, part)
		case part == "tags":
			return listTags(c)
		case part == "builds":
			return listBuilds(c)
		}
		return refuseRoute(c)
	}},
}

// uuidOf formats random bytes as a UUID.
func uuidOf(b []byte) string {
	return fmt.Sprintf("%x-%x-4%03x-8%03x-%x", b[:4], b[4:6], int(b[6]&15)<<8|int(b[7]), int(b[8]&15)<<8|int(b[9]), b[10:16])
}

type buildInfo struct {
	ID         string    `json:"buildID"`
	Status     string    `json:"status"`
	CreatedAt  time.Time `json:"createdAt"`
	UpdatedAt  time.Time `json:"updatedAt"`
	FinishedAt time.Time `json:"finishedAt,omitzero"`
	CPUCount   int       `json:"cpuCount"`
	MemoryMB   int       `json:"memoryMB"`
	Tags       []string  `json:"tags"`
}

func (t *template) describeBuild(b *templateBuild) buildInfo {
	info := buildInfo{
		ID: b.ID, Status: b.Status, CreatedAt: b.Created, UpdatedAt: b.Updated, CPUCount: b.CPUs, MemoryMB: b.MemoryMiB,
		Tags: append(t.tagsOf(b.ID), b.Wanted...),
	}
	if b.finished() {
		info.FinishedAt = b.Updated
	}
	return info
}

type templateInfo struct {
	ID           string     `json:"templateID"`
	Names        []string   `json:"names"`
	Aliases      []string   `json:"aliases"`
	CreatedAt    time.Time  `json:"createdAt"`
	UpdatedAt    time.Time  `json:"updatedAt"`
	BuildCount   int        `json:"buildCount"`
	BuildStatus  string     `json:"buildStatus"`
	DefaultBuild *buildInfo `json:"defaultBuild,omitempty"`

	// These are of the default build, or else of the last.
	BuildID     string `json:"buildID"`
	CPUCount    int    `json:"cpuCount"`
	MemoryMB    int    `json:"memoryMB"`
	DiskSizeMB  int64  `json:"diskSizeMB"`
	EnvdVersion string `json:"envdVersion"`

	// The SDKs demand these, which are always empty.
	Public        bool `json:"public"`
	IsDefault     bool `json:"isDefault"`
	CreatedBy     any  `json:"createdBy"`
	LastSpawnedAt any  `json:"lastSpawnedAt"`
	SpawnCount    int  `json:"spawnCount"`
}

func (t *template) describe() templateInfo {
	last := t.Builds[len(t.Builds)-1]
	b, names := cmp.Or(t.tagged(defaultTag), last), []string{t.name}
	info := templateInfo{
		ID: t.name, Names: names, Aliases: names, CreatedAt: t.Created, UpdatedAt: last.Updated, BuildCount: len(t.Builds), BuildStatus: b.Status,
		BuildID: b.ID, CPUCount: b.CPUs, MemoryMB: b.MemoryMiB, DiskSizeMB: b.DiskBytes >> 20, EnvdVersion: envdVersion,
	}
	if t.tagged(defaultTag) != nil {
		info.DefaultBuild = new(t.describeBuild(b))
	}
	return info
}

func getTemplate(c *call) error {
	t, err := c.templates.find(c.ctx, c.r.PathValue("template"))
	if err != nil {
		return err
	}
	return c.send(http.StatusOK, t.describe())
}

func listTemplates(c *call) error {
	if _, err := c.queryWith("limit", "nextToken"); err != nil {
		return err
	}
	all, err := c.templates.list(c.ctx)
	if err != nil {
		return err
	}
	var infos []templateInfo
	for _, t := range all {
		infos = append(infos, t.describe())
	}
	return sendPage(c, infos, func(info templateInfo) string { return info.ID }, false)
}

func listBuilds(c *call) error {
	query, err := c.queryWith("statuses", "tags", "limit", "nextToken")
	if err != nil {
		return err
	}
	t, err := c.templates.find(c.ctx, c.r.PathValue("template"))
	if err != nil {
		return err
	}
	passes := func(filter string, values ...string) bool {
		wanted := query.Get(filter)
		return wanted == "" || slices.ContainsFunc(strings.Split(wanted, ","), func(one string) bool { return slices.Contains(values, one) })
	}
	var found []buildInfo
	for _, b := range t.Builds {
		if info := t.describeBuild(b); passes("statuses", info.Status) && passes("tags", info.Tags...) {
			found = append(found, info)
		}
	}
	return sendPage(c, found, func(info buildInfo) string { return byTime(info.CreatedAt, info.ID) }, true)
}

func findAlias(c *call, reference string) error {
	id, err := c.templates.idOf(c.ctx, reference)
	if err != nil {
		return err
	}
	return c.send(http.StatusOK, map[string]any{"templateID": id, "public": false})
}

func deleteTemplate(c *call) error {
	name, tag := splitTag(c.r.PathValue("template"))
	t, err := c.templates.read(c.ctx, name)
	if err != nil {
		return err
	}
	checkpoint, err := c.templates.plainCheckpoint(c.ctx, name)
	switch {
	case err != nil:
		return err
	case t.etag == "" && !isPlainTemplate(checkpoint):
		return errNoTemplate(name)
	case tag != defaultTag:
		return errcode.Errorf(errcode.Invalid, "this deletes a whole template, so give its name without a tag, or else remove the tag")
	}
	if c.entry.Target = name; t.etag != "" {
		err = c.templates.remove(c.ctx, name)
	}
	if err == nil && isPlainTemplate(checkpoint) {
		err = c.templates.removeCheckpoint(c.ctx, name)
	}
	if err != nil {
		return err
	}
	return c.sendNoContent()
}

func listTags(c *call) error {
	t, err := c.templates.find(c.ctx, c.r.PathValue("template"))
	if err != nil {
		return err
	}
	all := []map[string]any{}
	for _, tag := range slices.Sorted(maps.Keys(t.Tags)) {
		all = append(all, map[string]any{"tag": tag, "buildID": t.Tags[tag].Build, "createdAt": t.Tags[tag].Assigned})
	}
	return c.send(http.StatusOK, all)
}

func tagTemplate(c *call) error {
	var in struct {
		Target string   `json:"target"`
		Tags   []string `json:"tags"`
	}
	if err := c.decode(&in); err != nil {
		return err
	}
	name, tag := splitTag(in.Target)
	var b *templateBuild
	err := c.templates.changeTags(c.ctx, name, in.Tags, func(t *template) error {
		if b = t.tagged(tag); b == nil {
			return errcode.Errorf(errcode.NotFound, "template %s has no finished build with the tag %.100q", name, tag)
		}
		t.tag(b.ID, in.Tags)
		return t.fits(nil)
	})
	if err != nil {
		return err
	}
	c.entry.Target = name + ":" + strings.Join(in.Tags, ",")
	return c.send(http.StatusCreated, map[string]any{"tags": in.Tags, "buildID": b.ID})
}

func untagTemplate(c *call) error {
	var in struct {
		Name string   `json:"name"`
		Tags []string `json:"tags"`
	}
	if err := c.decode(&in); err != nil {
		return err
	}
	err := c.templates.changeTags(c.ctx, in.Name, in.Tags, func(t *template) error {
		t.untag(in.Tags)
		return nil
	})
	if err != nil {
		return err
	}
	c.entry.Target = in.Name + ":" + strings.Join(in.Tags, ",")
	return c.sendNoContent()
}

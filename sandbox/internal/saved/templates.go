package saved

import (
	"context"
	"errors"
	"slices"
	"strings"
	"time"

	"golang.org/x/sync/errgroup"

	"wsfs/internal/storage/objstore"
	"wsfs/internal/storage/volume"
	"wsfs/sandbox/internal/record"
	"wsfs/sandbox/model"
	"wsfs/sandbox/vmm"
)

// A template is the VM workspace of a guest that has just booted, and has been told nothing:
// no name, environment, secret or mount. A new sandbox restores it instead of booting, and
// stores only what it has changed since.
const (
	templatePurpose = "template"

	// TemplatePrefix starts the name under which a template is listed among the checkpoints.
	TemplatePrefix = templatePurpose + "-"
)

// TemplateWorkspace names the workspace of the template with a key.
func TemplateWorkspace(key string) string { return volume.InternalName(templatePurpose, key) }

// Template is one that the store has.
type Template struct {
	TemplateInfo
	Key      string
	Created  time.Time
	Stored   time.Time // by the store's clock
	Platform vmm.Platform
	Problem  error // why its manifest cannot be read
}

// Describe returns the template as callers see it.
func (t Template) Describe() model.Checkpoint {
	r := record.Record{
		Name: TemplatePrefix + t.Key, ID: t.Key, State: model.Paused, Created: t.Created, Checkpoint: record.CheckpointInfo{Kind: model.KindTemplate},
		Image: t.Image, Shape: t.Shape, DiskBytes: t.DiskBytes, Platform: t.Platform,
	}
	c := r.DescribeCheckpoint()
	if t.Problem != nil {
		c.Problem = t.Problem.Error()
	}
	return c
}

// Templates returns the templates in the order of their keys.
func (s *Store) Templates(ctx context.Context) ([]Template, error) {
	names, err := s.Workspaces.Volumes.InternalNames(ctx, templatePurpose)
	if err != nil {
		return nil, err
	}
	all := make([]Template, len(names))
	group, ctx := errgroup.WithContext(ctx)
	group.SetLimit(record.Readers)
	for i, name := range names {
		group.Go(func() error {
			head, err := s.Workspaces.Volumes.ReadHead(ctx, name)
			if errors.Is(err, volume.ErrVersion) || err == nil && head.State != volume.Live {
				return nil
			} else if err != nil {
				return err
			}
			manifest, problem := s.FetchManifest(ctx, volume.Spec{Workspace: name})
			all[i] = Template{manifest.Template, strings.TrimPrefix(name, TemplateWorkspace("")), head.Created, head.Modified, manifest.Platform, problem}
			return nil
		})
	}
	err = group.Wait()
	return slices.DeleteFunc(all, func(t Template) bool { return t.Key == "" }), err
}

// DropTemplates deletes the selected templates, and the modules workspaces that only they came
// from. That is safe at any time, since sandboxes keep their own trees.
func (s *Store) DropTemplates(ctx context.Context, selected func(Template) bool) error {
	return s.dropTemplates(ctx, selected, nil)
}

// dropTemplates also deletes more modules workspaces, unless a template that stays came from them.
func (s *Store) dropTemplates(ctx context.Context, selected func(Template) bool, modules []string) error {
	all, err := s.Templates(ctx)
	var kept []Template
	for _, t := range all {
		if !selected(t) {
			kept = append(kept, t)
			continue
		}
		if name := modulesWorkspace(t.Modules); t.Modules != "" && !slices.Contains(modules, name) {
			modules = append(modules, name)
		}
		err = errors.Join(err, s.Workspaces.Delete(ctx, TemplateWorkspace(t.Key)))
	}
	if err != nil {
		return err
	}
	return s.dropModules(ctx, kept, modules)
}

// usePrefix starts the key of an empty object, whose time says when a template or a modules
// workspace was last used.
const usePrefix = "used/"

// NoteUse keeps a template from DropUnusedTemplates. It writes only if this daemon has not done so
// for the time given.
func (s *Store) NoteUse(ctx context.Context, workspace string, every time.Duration) {
	if last, ok := s.uses.Load(workspace); ok && time.Since(last.(time.Time)) < every {
		return
	}
	if !s.writeUse(ctx, workspace) {
		return
	}
	for name, last := range s.uses.Range {
		if time.Since(last.(time.Time)) >= every {
			s.uses.Delete(name)
		}
	}
	s.uses.Store(workspace, time.Now())
}

func (s *Store) writeUse(ctx context.Context, workspace string) bool {
	volumes := s.Workspaces.Volumes
	_, err := volumes.Objects().Put(ctx, volumes.Key(usePrefix+workspace), nil, objstore.Condition{})
	if err != nil {
		volumes.Log().Warn("cannot note that a cache is in use", "workspace", workspace, "error", err)
	}
	return err == nil
}

// DropUnusedTemplates deletes the templates, and the modules workspaces among heads, that were
// neither made nor used within a time.
func (s *Store) DropUnusedTemplates(ctx context.Context, heads []*volume.Head, within time.Duration) error {
	volumes := s.Workspaces.Volumes
	notes, err := volumes.Objects().List(ctx, volumes.Key(usePrefix))
	if err != nil {
		return err
	}
	used := map[string]bool{}
	for _, note := range notes {
		if time.Since(note.Modified) <= within {
			used[strings.TrimPrefix(note.Key, volumes.Key(usePrefix))] = true
		} else {
			err = errors.Join(err, volumes.Objects().Delete(ctx, note.Key))
		}
	}
	isUnused := func(t Template) bool { return !used[TemplateWorkspace(t.Key)] && time.Since(t.Stored) > within }
	return errors.Join(err, s.dropTemplates(ctx, isUnused, unusedModules(heads, used, within)))
}

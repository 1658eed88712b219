package e2b

import (
	"cmp"
	"context"
	"crypto/sha256"
	"errors"
	"regexp"
	"slices"
	"strings"

	"golang.org/x/sync/errgroup"

	"wsfs/internal/base/errcode"
	"wsfs/internal/storage/volume"
	"wsfs/internal/vmimage/boot"
	"wsfs/internal/vmimage/oci"
	"wsfs/sandbox/model"
)

// A template's ID is its name. NAME or NAME:TAG stands for one of these:
//
//   - The checkpoint of the build that has the tag, if the template was built here.
//   - The checkpoint of that name, such as a snapshot. If there are both, the newer one counts.
//   - An image.

// E2B's programs expect this user, and work in its home.
const defaultUser, home = "user", "/home/" + defaultUser

// defaultTag is the one that a name without a tag stands for.
const defaultTag = "default"

// maxTemplateName leaves room for the end of the name of a build's checkpoint.
const maxTemplateName = 85

var (
	isTag       = regexp.MustCompile(`^\w[\w.-]{0,99}$`).MatchString
	buildSuffix = regexp.MustCompile(`\.build-[0-9a-f]{8}$`)
)

func checkpointOfBuild(template, buildID string) string { return template + ".build-" + buildID[:8] }

// templateOf is the reverse of templateStore.use.
func templateOf(box model.Sandbox) string {
	return cmp.Or(buildSuffix.ReplaceAllString(box.From, ""), box.Image)
}

func checkTemplateName(name string) error {
	if volume.CheckName("template", name) != nil || len(name) > maxTemplateName || name == "tags" || name == "aliases" || buildSuffix.MatchString(name) {
		return errcode.Errorf(errcode.Invalid, "a template's name has up to %d letters, digits, '.', '_' and '-', starts with a letter or digit, "+
			`and is not "tags", "aliases" or that of a build's checkpoint`, maxTemplateName)
	}
	return nil
}

func checkTags(tags []string) error {
	if len(tags) > maxTags || slices.ContainsFunc(tags, func(tag string) bool { return !isTag(tag) }) {
		return errcode.Errorf(errcode.Invalid, "a template has up to %d tags, each of 1 to 100 letters, digits, '.', '_' and '-'", maxTags)
	}
	return nil
}

func splitTag(reference string) (name, tag string) {
	if name, tag, found := strings.Cut(reference, ":"); found {
		return name, tag
	}
	return reference, defaultTag
}

// origin is what a template's name stands for. It is zero for an image.
type origin struct {
	checkpoint model.Checkpoint
	build      *templateBuild // if the checkpoint is a build's
}

// plainCheckpoint returns the checkpoint of a name, which is zero if there is none.
func (s *templateStore) plainCheckpoint(ctx context.Context, name string) (model.Checkpoint, error) {
	if volume.CheckName("checkpoint", name) != nil {
		return model.Checkpoint{}, nil
	}
	checkpoint, err := s.manager.Checkpoints().Get(ctx, name)
	if errcode.Of(err) == errcode.NotFound {
		return model.Checkpoint{}, nil
	}
	return checkpoint, err
}

// resolve returns what NAME or NAME:TAG stands for.
func (s *templateStore) resolve(ctx context.Context, reference string) (found origin, err error) {
	name, tag := splitTag(reference)
	t, err := s.read(ctx, name)
	if err == nil && tag == defaultTag {
		found.checkpoint, err = s.plainCheckpoint(ctx, name)
	}
	b := t.tagged(tag)
	switch {
	case err != nil:
	case b != nil && (found.checkpoint.Problem != "" || !found.checkpoint.Created.After(t.Tags[tag].Assigned)):
		found.build = b
		found.checkpoint, err = s.manager.Checkpoints().Get(ctx, b.Checkpoint)
	case found.checkpoint.Name == "" && t.exists():
		// No registry is asked for what was meant to be built here.
		var isImage bool
		if isImage, err = s.knowsImage(ctx, reference); err == nil && !isImage {
			err = errcode.Errorf(errcode.NotFound, "template %s has no finished build with the tag %.100q", name, tag)
		}
	}
	return found, err
}

// knowsImage reports whether a name is that of an alias, or of an image in the store.
func (s *templateStore) knowsImage(ctx context.Context, name string) (bool, error) {
	target, refusal := s.manager.Policy().Image(name)
	if refusal != nil || target != name || name == boot.BusyboxHost {
		return refusal == nil, nil
	}
	parsed, malformed := oci.ParseName(name)
	images, err := s.manager.Images().List(ctx)
	return malformed == nil && slices.ContainsFunc(images, func(i model.Image) bool { return i.Name == parsed.String() }), err
}

// use completes a spec with what a template's name stands for.
func (s *templateStore) use(ctx context.Context, spec *model.Spec, name string) error {
	found, err := s.resolve(ctx, name)
	checkpoint := found.checkpoint
	if spec.AddUser = defaultUser; checkpoint.Name == "" {
		spec.Image, spec.User, spec.WorkspacePath = name, defaultUser, home
		return err
	}
	// Its files and processes rely on where its workspace is, and its memory on its user and its hardware.
	if spec.From = checkpoint.Name; checkpoint.Cold {
		spec.User = cmp.Or(checkpoint.User, defaultUser)
	}
	otherHardware := cmp.Or(spec.CPUs, checkpoint.CPUs) != checkpoint.CPUs || cmp.Or(spec.MemoryMiB, checkpoint.MemoryMiB) != checkpoint.MemoryMiB
	if found.build != nil && otherHardware && checkpoint.Labels[snapshotLabel] == "" { // a snapshot's memory is never left out unasked
		if spec.Cold = true; found.build.Start.Command != "" {
			err = errors.Join(err, errcode.Errorf(errcode.Invalid, "cpuCount and memoryMB: the start command of this template runs with %d and %d; "+
				"build it with others", checkpoint.CPUs, checkpoint.MemoryMiB))
		}
	}
	return err
}

// idOf returns the ID for a reference that a sandbox can be made of. A name without a tag counts if any of its tags does.
func (s *templateStore) idOf(ctx context.Context, reference string) (string, error) {
	name, _ := splitTag(reference)
	if t, err := s.read(ctx, reference); err != nil || len(t.Tags) > 0 {
		return name, err
	} else if found, err := s.resolve(ctx, reference); err != nil || found.checkpoint.Name != "" {
		return name, err
	} else if known, err := s.knowsImage(ctx, reference); err != nil || known {
		return reference, err
	}
	return "", errcode.New(errcode.NotFound, "no template has this name") // which may hold a password
}

// isPlainTemplate reports whether a checkpoint is listed, and can be deleted, as a template.
func isPlainTemplate(checkpoint model.Checkpoint) bool {
	return checkpoint.Kind == model.KindUser && !buildSuffix.MatchString(checkpoint.Name)
}

// asTemplate shows a checkpoint as a template with one build.
func asTemplate(checkpoint model.Checkpoint) *template {
	hash := sha256.Sum256([]byte(checkpoint.ID))
	b := &templateBuild{
		ID: uuidOf(hash[:]), Status: ready, Created: checkpoint.Created, Updated: checkpoint.Created,
		CPUs: checkpoint.CPUs, MemoryMiB: checkpoint.MemoryMiB, DiskBytes: checkpoint.DiskBytes,
	}
	return &template{name: checkpoint.Name, Created: b.Created, Builds: []*templateBuild{b}, Tags: map[string]tagEntry{defaultTag: {b.ID, b.Created}}}
}

// find returns a template that was built here, or else a checkpoint as one.
func (s *templateStore) find(ctx context.Context, name string) (*template, error) {
	if t, err := s.current(ctx, name); err != nil || t.exists() {
		return t, err
	} else if checkpoint, err := s.plainCheckpoint(ctx, name); err != nil || isPlainTemplate(checkpoint) && checkpoint.Problem == "" {
		return asTemplate(checkpoint), err
	}
	return nil, errNoTemplate(name)
}

// list returns all that find would, by name.
func (s *templateStore) list(ctx context.Context) (map[string]*template, error) {
	const readers = 16
	checkpoints, err := s.manager.Checkpoints().List(ctx)
	if err != nil {
		return nil, err
	}
	names, err := s.names(ctx)
	if err != nil {
		return nil, err
	}
	built := make([]*template, len(names))
	group, ctx := errgroup.WithContext(ctx)
	group.SetLimit(readers)
	for i, name := range names {
		group.Go(func() (err error) {
			built[i], err = s.current(ctx, name)
			return err
		})
	}
	if err := group.Wait(); err != nil {
		return nil, err
	}
	all := map[string]*template{}
	for _, checkpoint := range checkpoints {
		if isPlainTemplate(checkpoint) && checkpoint.Problem == "" {
			all[checkpoint.Name] = asTemplate(checkpoint)
		}
	}
	for _, t := range built {
		if t.exists() {
			all[t.name] = t
		}
	}
	return all, nil
}

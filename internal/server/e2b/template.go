package e2b

import (
	"cmp"
	"errors"
	"regexp"
	"slices"
	"strings"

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

// templateOf is the reverse of useTemplate.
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
func (c *call) plainCheckpoint(name string) (model.Checkpoint, error) {
	if volume.CheckName("checkpoint", name) != nil {
		return model.Checkpoint{}, nil
	}
	checkpoint, err := c.manager.Checkpoints().Get(c.ctx, name)
	if errcode.Of(err) == errcode.NotFound {
		return model.Checkpoint{}, nil
	}
	return checkpoint, err
}

func (c *call) resolveTemplate(reference string) (found origin, err error) {
	name, tag := splitTag(reference)
	t, err := c.templates.read(c.ctx, name)
	if err == nil && tag == defaultTag {
		found.checkpoint, err = c.plainCheckpoint(name)
	}
	b := t.tagged(tag)
	switch {
	case err != nil:
	case b != nil && (found.checkpoint.Problem != "" || !found.checkpoint.Created.After(t.Tags[tag].Assigned)):
		found.build = b
		found.checkpoint, err = c.manager.Checkpoints().Get(c.ctx, b.Checkpoint)
	case found.checkpoint.Name == "" && t.exists():
		// No registry is asked for what was meant to be built here.
		var isImage bool
		if isImage, err = c.knowsImage(reference); err == nil && !isImage {
			err = errcode.Errorf(errcode.NotFound, "template %s has no finished build with the tag %.100q", name, tag)
		}
	}
	return found, err
}

// knowsImage reports whether a name is that of an alias, or of an image in the store.
func (c *call) knowsImage(name string) (bool, error) {
	target, refusal := c.manager.Policy().Image(name)
	if refusal != nil || target != name || name == boot.BusyboxHost {
		return refusal == nil, nil
	}
	parsed, malformed := oci.ParseName(name)
	images, err := c.manager.Images().List(c.ctx)
	return malformed == nil && slices.ContainsFunc(images, func(i model.Image) bool { return i.Name == parsed.String() }), err
}

// useTemplate completes a spec with what a template's name stands for.
func (c *call) useTemplate(spec *model.Spec, name string) error {
	found, err := c.resolveTemplate(name)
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

package e2b

import (
	"cmp"

	"wsfs/internal/base/errcode"
	"wsfs/internal/storage/volume"
	"wsfs/sandbox/model"
)

// E2B's programs expect this user, and work in its home.
const defaultUser, home = "user", "/home/" + defaultUser

// useTemplate completes a spec with what a template's name stands for: a checkpoint, or else an image.
func (c *call) useTemplate(spec *model.Spec, name string) error {
	spec.AddUser = defaultUser
	if volume.CheckName("checkpoint", name) == nil {
		checkpoint, err := c.manager.Checkpoints().Get(c.ctx, name)
		if err == nil {
			// Its files and processes rely on where its workspace is, and its memory on its user.
			spec.From = name
			if checkpoint.Cold {
				spec.User = cmp.Or(checkpoint.User, defaultUser)
			}
			return nil
		} else if errcode.Of(err) != errcode.NotFound {
			return err
		}
	}
	spec.Image, spec.User, spec.WorkspacePath = name, defaultUser, home
	return nil
}

// templateOf is the reverse of useTemplate.
func templateOf(box model.Sandbox) string { return cmp.Or(box.From, box.Image) }

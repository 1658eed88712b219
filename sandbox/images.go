package sandbox

import (
	"context"
	"io"

	"wsfs/sandbox/internal/images"
	"wsfs/sandbox/model"
)

// Images is the OCI images in the store. Create pulls an image that is not among them.
type Images struct{ store *images.Store }

// Images returns the namespace's images.
func (m *Manager) Images() Images { return Images{m.images} }

// List returns the images in the order of their names.
func (i Images) List(ctx context.Context) ([]model.Image, error) { return i.store.List(ctx) }

// Pull makes a name stand for the image that its registry has now.
func (i Images) Pull(ctx context.Context, name string) (model.Image, error) {
	return i.store.Pull(ctx, name)
}

// Load adds the images of an OCI layout or of `docker save`. They keep their own names, unless
// a name is given for the archive's one image.
func (i Images) Load(ctx context.Context, archive io.Reader, name string) ([]model.Image, error) {
	return i.store.Load(ctx, archive, name)
}

// Remove forgets a name. Sandboxes that were made from the image are not affected.
func (i Images) Remove(ctx context.Context, name string) error { return i.store.Remove(ctx, name) }

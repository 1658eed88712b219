package sandbox

import (
	"context"

	"wsfs/client"
	"wsfs/internal/image"
)

// imageInfo is what an image's name stood for when a sandbox was made.
type imageInfo struct {
	Digest  string   `json:"digest,omitempty"`
	Env     []string `json:"env,omitempty"`
	User    string   `json:"user,omitempty"`
	WorkDir string   `json:"work_dir,omitempty"`
}

type imageStore struct{}

// resolveImage makes sure that the store has the disk of an image.
func (m *Manager) resolveImage(_ context.Context, name string) (imageInfo, error) {
	target, err := m.policy.Image(name)
	if err == nil && target != image.BusyboxHost {
		err = failure(client.CodeInvalid, "image %.200q: %v", name, image.ErrUnknownImage)
	}
	return imageInfo{}, err
}

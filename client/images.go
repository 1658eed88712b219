package client

import (
	"context"
	"io"
	"net/http"
	"time"
)

// Image is a named image whose disk is in the namespace's store.
type Image struct {
	Name      string    `json:"name" doc:"The name with its tag, after applying the operator's aliases"`
	Digest    string    `json:"digest" doc:"The digest of its configuration, which Docker calls the image's ID"`
	DiskBytes int64     `json:"disk_bytes" doc:"The size of its disk, before compression"`
	Loaded    bool      `json:"loaded" doc:"It came from an archive, not from a registry"`
	Added     time.Time `json:"added" doc:"When it was last pulled or loaded"`
}

func imageRoute(name string, segments ...string) string {
	return route(segments...) + "?" + query(map[string]any{"image": name}).Encode()
}

// Images lists the images in the order of their names.
func (c *Client) Images(ctx context.Context) ([]Image, error) {
	return call[[]Image](ctx, c, http.MethodGet, route("images"), nil)
}

// PullImage fetches an image from its registry, and points the name at the current version.
func (c *Client) PullImage(ctx context.Context, name string) (Image, error) {
	return call[Image](ctx, c, http.MethodPost, imageRoute(name, "images", "pull"), nil)
}

// LoadImages adds the images in a tar archive of an OCI layout, or in the output of `docker save`,
// under their names in the archive. If name is set, the archive must have exactly one image, which
// gets that name instead.
//
// If one of several images fails, those before it stay.
func (c *Client) LoadImages(ctx context.Context, archive io.Reader, name string) ([]Image, error) {
	return call[[]Image](ctx, c, http.MethodPost, imageRoute(name, "images", "load"), archive)
}

// RemoveImage removes an image's name. Sandboxes that were created from it keep their disks.
func (c *Client) RemoveImage(ctx context.Context, name string) error {
	return c.do(ctx, http.MethodDelete, imageRoute(name, "images"), nil)
}

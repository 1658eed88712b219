package client

import (
	"context"
	"io"
	"net/http"
	"time"
)

// Image is a name that the namespace's store has a disk for.
type Image struct {
	Name      string    `json:"name" doc:"After the operator's aliases, and with its tag"`
	Digest    string    `json:"digest" doc:"Of its configuration, which Docker calls the image's ID"`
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

// PullImage makes a name stand for what its registry has now.
func (c *Client) PullImage(ctx context.Context, name string) (Image, error) {
	return call[Image](ctx, c, http.MethodPost, imageRoute(name, "images", "pull"), nil)
}

// LoadImages adds the images in a tar archive of an OCI layout, or in what
// `docker save` wrote, under the names that they have there. If name is set,
// the archive must hold one image, which gets that name instead.
func (c *Client) LoadImages(ctx context.Context, archive io.Reader, name string) ([]Image, error) {
	return call[[]Image](ctx, c, http.MethodPost, imageRoute(name, "images", "load"), archive)
}

// RemoveImage forgets a name. Sandboxes that were made from it keep their disks.
func (c *Client) RemoveImage(ctx context.Context, name string) error {
	return c.do(ctx, http.MethodDelete, imageRoute(name, "images"), nil)
}

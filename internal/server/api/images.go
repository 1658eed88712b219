package api

import (
	"context"
	"net/http"

	"wsfs/client"
	"wsfs/internal/vmimage/oci"
)

type imageInput struct {
	Image string `query:"image" required:"true" doc:"A reference, or one of the operator's aliases"`
}

type loadInput struct {
	Image string `query:"image" doc:"The name for the archive's one image, in place of its own"`
	Upload
}

// auditImage keeps only a valid name, since another may hold a password.
func auditImage(ctx context.Context, name string) {
	if _, err := oci.ParseName(name); err == nil {
		entryOf(ctx).Target = name
	}
}

func (s *server) imageRoutes() {
	route(s, "list-images", http.MethodGet, "/images", "List the images in the store",
		func(ctx context.Context, _ *struct{}) ([]client.Image, error) {
			result, err := s.Manager.Images().List(ctx)
			return convert(result, toImage), err
		})
	route(s, "pull-image", http.MethodPost, "/images/pull", "Fetch or refresh an image from its registry",
		func(ctx context.Context, in *imageInput) (client.Image, error) {
			auditImage(ctx, in.Image)
			result, err := s.Manager.Images().Pull(ctx, in.Image)
			return toImage(result), err
		})
	register(s, takesBytes(operation("load-images", http.MethodPost, "/images/load", "Add the images of an OCI layout or of `docker save`")),
		jsonReply(func(ctx context.Context, in *loadInput) ([]client.Image, error) {
			src := in.reader()
			defer src.finish()
			auditImage(ctx, in.Image)
			images, err := s.Manager.Images().Load(ctx, src, in.Image)
			if len(images) > 0 {
				entry := entryOf(ctx)
				entry.Target = images[0].Name
				for _, image := range images[1:] {
					entry.Target += " " + image.Name
				}
			}
			return convert(images, toImage), err
		}))
	action(s, operation("remove-image", http.MethodDelete, "/images", "Forget an image's name"),
		func(ctx context.Context, in *imageInput) error {
			auditImage(ctx, in.Image)
			return s.Manager.Images().Remove(ctx, in.Image)
		})
}

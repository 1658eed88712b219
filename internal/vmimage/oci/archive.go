package oci

import (
	"archive/tar"
	"bytes"
	"cmp"
	"context"
	"encoding/json"
	"errors"
	"io"
	"path"
	"slices"
	"strings"

	v1 "github.com/google/go-containerregistry/pkg/v1"
)

const (
	maxArchiveMembers = 20_000
	maxArchiveNames   = 100
)

// Archive is a tar archive of an OCI layout, or the output of `docker save`. Its images can be
// built until it is closed.
type Archive struct {
	Images []Tagged

	contents *dataFile
	files    map[string]span
	links    map[string]string // docker save writes a repeated layer as a link
}

// Tagged is an image with its names in the archive, if any.
type Tagged struct {
	*Image
	Names []string
}

// ReadArchive copies an archive, which may be compressed, into a file within dir.
func ReadArchive(ctx context.Context, src io.Reader, dir string) (*Archive, error) {
	data, err := newDataFile(dir)
	if err != nil {
		return nil, err
	}
	a := &Archive{contents: data, files: map[string]span{}, links: map[string]string{}}
	if err = a.receive(src, &budget{ctx: ctx}); err == nil {
		err = a.findImages()
	}
	if err != nil {
		a.Close()
		return nil, err
	}
	return a, nil
}

// Close frees the copy.
func (a *Archive) Close() { a.contents.close() }

func (a *Archive) receive(src io.Reader, b *budget) error {
	plain, release, err := b.decompress(b.input(src))
	if err != nil {
		return err
	}
	defer release()
	members := tar.NewReader(plain)
	for range maxArchiveMembers {
		h, err := members.Next()
		if errors.Is(err, io.EOF) {
			if _, err := io.Copy(io.Discard, plain); err != nil {
				return malformed(err)
			}
			return a.contents.flush()
		} else if err != nil && !errors.Is(err, tar.ErrInsecurePath) {
			return malformed(err)
		} else if len(h.Name)+len(h.Linkname) > maxPath {
			return invalid("a member's name may have at most %d bytes", maxPath)
		}
		switch name := path.Join("/", h.Name); h.Typeflag {
		case tar.TypeReg, tar.TypeGNUSparse:
			if a.files[name], err = a.contents.add(members, h.Size, b); err != nil {
				return err
			}
		case tar.TypeSymlink:
			a.links[name] = path.Join(path.Dir(name), h.Linkname)
		case tar.TypeLink:
			a.links[name] = path.Join("/", h.Linkname)
		}
	}
	return invalid("it may have at most %d members", maxArchiveMembers)
}

func (a *Archive) find(name string) (span, bool) {
	name = path.Join("/", name)
	at, ok := a.files[cmp.Or(a.links[name], name)]
	return at, ok
}

func (a *Archive) file(name string, digest v1.Hash) blob {
	return blob{digest, func() (io.ReadCloser, error) {
		at, ok := a.find(name)
		if !ok {
			return nil, invalid("the archive lacks %.200q; save the image again, for linux/amd64", name)
		}
		return io.NopCloser(a.contents.open(at)), nil
	}}
}

func (a *Archive) blob(digest v1.Hash) blob {
	return a.file(path.Join("blobs", digest.Algorithm, digest.Hex), digest)
}

func (a *Archive) manifest(digest v1.Hash) ([]byte, error) { return a.blob(digest).read() }

func (a *Archive) decode(name string, into any) error {
	text, err := a.file(name, v1.Hash{}).read()
	if err != nil {
		return err
	}
	return malformed(json.Unmarshal(text, into))
}

var errTooManyImages = invalid("it may have at most %d images and names; save fewer at a time", maxArchiveNames)

func (a *Archive) findImages() (err error) {
	if _, ok := a.find("manifest.json"); ok {
		err = a.readDocker()
	} else if _, ok := a.find("index.json"); ok {
		err = a.readLayout()
	}
	if err == nil && len(a.Images) == 0 {
		err = invalid("it holds no image; give an OCI layout, with index.json at its top, or what `docker save` wrote")
	}
	return err
}

func (a *Archive) readDocker() error {
	var entries []struct {
		Config           string
		RepoTags, Layers []string
	}
	if err := a.decode("manifest.json", &entries); err != nil {
		return err
	}
	names := 0
	for _, entry := range entries {
		names += max(1, len(entry.RepoTags))
		if names > maxArchiveNames {
			return errTooManyImages
		}
		// The configuration's digest is given only by its file name, and not always.
		var stated v1.Hash
		if hash, err := v1.NewHash("sha256:" + strings.TrimSuffix(strings.TrimPrefix(path.Base(entry.Config), "sha256:"), ".json")); err == nil {
			stated = hash
		}
		text, err := a.file(entry.Config, stated).read()
		if err != nil {
			return err
		}
		actual, _, err := v1.SHA256(bytes.NewReader(text))
		if err != nil {
			return err
		}
		image := &Image{config: a.file(entry.Config, actual)}
		for _, layer := range entry.Layers {
			image.layers = append(image.layers, a.file(layer, v1.Hash{}))
		}
		a.Images = append(a.Images, Tagged{image, entry.RepoTags})
	}
	return nil
}

func (a *Archive) readLayout() error {
	var index document
	if err := a.decode("index.json", &index); err != nil {
		return err
	} else if len(index.Manifests) > maxArchiveNames {
		return errTooManyImages
	} else if len(index.Manifests) > 0 && !slices.ContainsFunc(index.Manifests, runsHere) {
		return errPlatform
	}
	for _, entry := range index.Manifests {
		if !runsHere(entry) {
			continue
		}
		text, err := a.manifest(entry.Digest)
		if err != nil {
			return err
		}
		var tagged Tagged
		if tagged.Image, err = resolve(a, text); err != nil {
			return err
		}
		// The second annotation is often only a tag, which is not a usable name.
		name := cmp.Or(entry.Annotations["io.containerd.image.name"], entry.Annotations["org.opencontainers.image.ref.name"])
		if strings.ContainsAny(name, ":/") {
			tagged.Names = []string{name}
		}
		a.Images = append(a.Images, tagged)
	}
	return nil
}

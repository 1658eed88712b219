package sandbox

import (
	"context"
	"crypto/sha256"
	"encoding/json"
	"errors"
	"fmt"
	"io"
	"os"
	"slices"
	"strings"
	"time"

	"golang.org/x/sync/errgroup"

	"wsfs/client"
	"wsfs/internal/base/errcode"
	"wsfs/internal/base/keylock"
	"wsfs/internal/storage/objstore"
	"wsfs/internal/storage/volume"
	"wsfs/internal/vmimage/boot"
	"wsfs/internal/vmimage/oci"
)

const (
	imageFormat = 1
	imagePrefix = "images/"

	// importsAtOnce bounds the pulls and loads of a namespace on this host, and so
	// their memory and disk.
	importsAtOnce = 2
	importTimeout = 2 * time.Hour
)

// imageInfo is what an image's name stood for when a sandbox was made. It is
// zero for busybox:host.
type imageInfo struct {
	Digest  string   `json:"digest,omitempty"`
	Env     []string `json:"env,omitempty"`
	User    string   `json:"user,omitempty"`
	WorkDir string   `json:"work_dir,omitempty"`
}

// imageWorkspace names the internal workspace that holds an image's disk.
func imageWorkspace(digest string) string {
	return volume.InternalName("image", strings.TrimPrefix(digest, "sha256:"))
}

// builtImage describes the disk in an image workspace.
type builtImage struct {
	Format int `json:"format"`
	imageInfo
	DiskBytes int64 `json:"disk_bytes"`
}

// imageRecord says what a name stands for.
type imageRecord struct {
	builtImage
	Name   string    `json:"name"`
	Loaded bool      `json:"loaded,omitempty"`
	Added  time.Time `json:"added"`
}

func (r imageRecord) describe() client.Image {
	return client.Image{Name: r.Name, Digest: r.Digest, DiskBytes: r.DiskBytes, Loaded: r.Loaded, Added: r.Added}
}

// imageStore is what this daemon's work on images takes turns at, in this order.
type imageStore struct {
	names, imports, digests, fetches keylock.Stile
}

func (m *Manager) imageKey(name oci.Name) string {
	return m.store.Key(fmt.Sprintf("%s%x", imagePrefix, sha256.Sum256([]byte(name.String()))))
}

func (m *Manager) readImageRecord(ctx context.Context, key string) (r imageRecord, err error) {
	text, _, err := m.store.Objects().Get(ctx, key, objstore.Range{})
	if err == nil {
		err = decodeFormat(text, imageFormat, &r)
	}
	if err != nil {
		return r, fmt.Errorf("read the record of an image: %w", err)
	}
	return r, nil
}

func (m *Manager) imageRecords(ctx context.Context) ([]imageRecord, error) {
	objects, err := m.store.Objects().List(ctx, m.store.Key(imagePrefix))
	if err != nil {
		return nil, fmt.Errorf("list the images: %w", err)
	}
	records := make([]imageRecord, len(objects))
	group, ctx := errgroup.WithContext(ctx)
	group.SetLimit(listReaders)
	for i, object := range objects {
		group.Go(func() (err error) {
			if records[i], err = m.readImageRecord(ctx, object.Key); errors.Is(err, objstore.ErrNotFound) {
				return nil
			}
			return err
		})
	}
	err = group.Wait()
	return slices.DeleteFunc(records, func(r imageRecord) bool { return r.Name == "" }), err
}

// Images lists the images in the order of their names.
func (m *Manager) Images(ctx context.Context) ([]client.Image, error) {
	records, err := m.imageRecords(ctx)
	images := []client.Image{}
	for _, r := range records {
		images = append(images, r.describe())
	}
	slices.SortFunc(images, func(a, b client.Image) int { return strings.Compare(a.Name, b.Name) })
	return images, err
}

var errBuiltIn = errcode.Errorf(errcode.Invalid, "the image %s is made of this host's busybox, and cannot be pulled, loaded or removed", boot.BusyboxHost)

// imageName returns what a caller's name stands for, if the policy allows it.
func (m *Manager) imageName(given string) (oci.Name, error) {
	target, err := m.policy.Image(given)
	if err != nil {
		return oci.Name{}, err
	} else if target == boot.BusyboxHost {
		return oci.Name{}, errBuiltIn
	}
	return oci.ParseName(target)
}

// resolveImage makes sure that the store has the disk of an image.
func (m *Manager) resolveImage(ctx context.Context, given string) (imageInfo, error) {
	name, err := m.imageName(given)
	if errors.Is(err, errBuiltIn) {
		return imageInfo{}, nil
	} else if err != nil {
		return imageInfo{}, err
	}
	r, found, err := m.storedImage(ctx, name)
	if err == nil && !found {
		r, err = m.pull(ctx, name, false)
	}
	return r.imageInfo, err
}

func (m *Manager) storedImage(ctx context.Context, name oci.Name) (r imageRecord, found bool, err error) {
	if r, err = m.readImageRecord(ctx, m.imageKey(name)); err == nil {
		_, err = m.store.LiveHead(ctx, imageWorkspace(r.Digest))
	}
	if errors.Is(err, objstore.ErrNotFound) || errors.Is(err, volume.ErrNotFound) {
		return r, false, nil
	}
	return r, err == nil, err
}

// PullImage makes a name stand for what its registry has now.
func (m *Manager) PullImage(ctx context.Context, given string) (client.Image, error) {
	name, err := m.imageName(given)
	if err != nil {
		return client.Image{}, err
	}
	r, err := m.pull(ctx, name, true)
	return r.describe(), err
}

func (m *Manager) pull(ctx context.Context, name oci.Name, refresh bool) (r imageRecord, err error) {
	defer func() {
		if err != nil {
			err = fmt.Errorf("pull the image %s: %w", name, err)
		}
	}()
	leave, err := m.images.names.Enter(ctx, name.String(), 1)
	if err != nil {
		return r, err
	}
	defer leave()
	if !refresh {
		if r, found, err := m.storedImage(ctx, name); found || err != nil {
			return r, err
		}
	}
	anywhere, err := m.policy.EgressOf(nil)
	if err != nil {
		return r, err
	}
	err = m.importing(ctx, func(ctx context.Context, dir string) error {
		pulled, err := oci.Pull(ctx, name, anywhere.Address)
		if err == nil {
			r, err = m.addImage(ctx, pulled, name, false, dir)
		}
		return err
	})
	return r, err
}

// importing runs a pull or a load with a scratch directory. A daemon that dies
// leaves that to the next one's sweep.
func (m *Manager) importing(ctx context.Context, do func(ctx context.Context, dir string) error) error {
	ctx, cancel := context.WithTimeoutCause(ctx, importTimeout, errcode.Errorf(errcode.Unavailable, "it took more than %v", importTimeout))
	defer cancel()
	defer context.AfterFunc(m.ctx, cancel)()
	leave, err := m.images.imports.Enter(ctx, "", importsAtOnce)
	if err != nil {
		return err
	}
	defer leave()
	dir, err := os.MkdirTemp(m.local.dir, "image-")
	if err != nil {
		return err
	}
	return errors.Join(do(ctx, dir), os.RemoveAll(dir))
}

// LoadImages adds the images of an archive, under the one name given or else their own.
func (m *Manager) LoadImages(ctx context.Context, src io.Reader, given string) (added []client.Image, err error) {
	if err := m.policy.MayLoadImages(); err != nil {
		return nil, err
	} else if given != "" {
		if _, err := m.loadableName(given); err != nil {
			return nil, err
		}
	}
	err = m.importing(ctx, func(ctx context.Context, dir string) error {
		archive, err := oci.ReadArchive(ctx, src, dir)
		if err != nil {
			return fmt.Errorf("load the archive: %w", err)
		}
		defer archive.Close()
		names, err := m.namesIn(archive.Images, given)
		if err != nil {
			return err
		}
		for i, tagged := range archive.Images {
			for _, name := range names[i] {
				r, err := m.addImage(ctx, tagged.Image, name, true, dir)
				if err != nil {
					return fmt.Errorf("load the image %s: %w", name, err)
				}
				added = append(added, r.describe())
			}
		}
		return nil
	})
	return added, err
}

// namesIn returns the names that each image is to get.
func (m *Manager) namesIn(images []oci.Tagged, given string) ([][]oci.Name, error) {
	names := make([][]oci.Name, len(images))
	for i, tagged := range images {
		if given != "" && tagged.Digest() != images[0].Digest() {
			return nil, errcode.Errorf(errcode.Invalid, "the archive holds several images, which cannot share a name; leave --name out")
		} else if given != "" && i > 0 {
			continue
		} else if given != "" {
			tagged.Names = []string{given}
		} else if len(tagged.Names) == 0 {
			return nil, errcode.Errorf(errcode.Invalid, "the archive has no name for the image %s; give one with --name", tagged.Digest())
		}
		for _, text := range tagged.Names {
			name, err := m.loadableName(text)
			if err != nil {
				return nil, err
			}
			names[i] = append(names[i], name)
		}
	}
	return names, nil
}

func (m *Manager) loadableName(given string) (oci.Name, error) {
	name, err := m.imageName(given)
	if err == nil && name.Pinned() {
		err = errcode.Errorf(errcode.Invalid, "only a registry can vouch for the digest in %s; give a name with a tag, with --name", name)
	}
	return name, err
}

// addImage names an image, whose disk it builds if the store has none.
func (m *Manager) addImage(ctx context.Context, from *oci.Image, name oci.Name, loaded bool, dir string) (imageRecord, error) {
	r := imageRecord{Name: name.String(), Loaded: loaded}
	before, err := m.readImageRecord(ctx, m.imageKey(name))
	if err != nil && !errors.Is(err, objstore.ErrNotFound) {
		return r, err
	}
	err = m.holdImage(ctx, from.Digest(), func(held heldImage) (err error) {
		if r.builtImage, err = held.build(ctx, from, dir); err != nil {
			return err
		}
		r.Added = time.Now().UTC()
		text, err := json.Marshal(r)
		if err == nil {
			_, err = m.store.Objects().Put(ctx, m.imageKey(name), text, objstore.Condition{})
		}
		return err
	})
	if err == nil && before.Digest != "" && before.Digest != r.Digest {
		if err := m.dropIfUnnamed(ctx, before.Digest); err != nil {
			m.log.Warn("cannot remove the disk that an image had before", "image", r.Name, "error", err)
		}
	}
	return r, err
}

// RemoveImage forgets a name, and with the last one the disk. Sandboxes and
// templates have forks of their own.
func (m *Manager) RemoveImage(ctx context.Context, given string) error {
	name, err := m.imageName(given)
	if errcode.Of(err) == errcode.Forbidden {
		name, err = oci.ParseName(given) // what may no longer be used can still go
	}
	if err != nil {
		return err
	}
	r, err := m.readImageRecord(ctx, m.imageKey(name))
	if errors.Is(err, objstore.ErrNotFound) {
		return errcode.Errorf(errcode.NotFound, "there is no image %s; `snapd image list` shows those that exist", name)
	} else if err != nil {
		return err
	}
	return m.holdImage(ctx, r.Digest, func(heldImage) error { return m.store.Objects().Delete(ctx, m.imageKey(name)) })
}

func (m *Manager) dropIfUnnamed(ctx context.Context, digest string) error {
	return m.holdImage(ctx, digest, func(heldImage) error { return nil })
}

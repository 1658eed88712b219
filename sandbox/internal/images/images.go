// Package images keeps OCI images in the store, as disks.
//
// Each disk is the one large file of an internal workspace, named by the image's digest.
// A small record for each name says which digest it stands for.
package images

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
	"golang.org/x/sync/semaphore"

	"wsfs/internal/base/errcode"
	"wsfs/internal/base/keylock"
	"wsfs/internal/storage/objstore"
	"wsfs/internal/storage/volume"
	"wsfs/internal/vmimage/boot"
	"wsfs/internal/vmimage/oci"
	"wsfs/sandbox/internal/record"
	"wsfs/sandbox/internal/saved"
	"wsfs/sandbox/model"
	"wsfs/sandbox/policy"
)

const (
	// Format is the newest version of an image's records.
	Format = 1

	keyPrefix = "images/"

	// importsAtOnce bounds the pulls and loads of a namespace on this host, and so
	// their memory and disk.
	importsAtOnce = 2
	importTimeout = 2 * time.Hour
)

// workspaceOf names the internal workspace that holds an image's disk.
func workspaceOf(digest string) string {
	return volume.InternalName("image", strings.TrimPrefix(digest, "sha256:"))
}

// builtImage describes the disk in an image workspace.
type builtImage struct {
	Format int `json:"format"`
	record.Image
	DiskBytes int64 `json:"disk_bytes"`
}

// nameRecord says what a name stands for.
type nameRecord struct {
	builtImage
	Name   string    `json:"name"`
	Loaded bool      `json:"loaded,omitempty"`
	Added  time.Time `json:"added"`
}

func (r nameRecord) describe() model.Image {
	return model.Image{Name: r.Name, Digest: r.Digest, DiskBytes: r.DiskBytes, Loaded: r.Loaded, Added: r.Added}
}

// Store is the images of a namespace. It is safe for concurrent use.
type Store struct {
	volumes *volume.Store
	saved   *saved.Store
	policy  *policy.Live
	daemon  context.Context // for cleaning up after a caller that has gone

	// These are taken in this order.
	names   keylock.Locks
	imports *semaphore.Weighted
	digests keylock.Locks
}

// New returns the images that a policy allows. Their work ends when daemon does.
func New(daemon context.Context, files *saved.Store, rules *policy.Live) *Store {
	return &Store{volumes: files.Workspaces.Volumes, saved: files, policy: rules, daemon: daemon, imports: semaphore.NewWeighted(importsAtOnce)}
}

func (s *Store) key(name oci.Name) string {
	return s.volumes.Key(fmt.Sprintf("%s%x", keyPrefix, sha256.Sum256([]byte(name.String()))))
}

func (s *Store) readRecord(ctx context.Context, key string) (r nameRecord, err error) {
	text, _, err := s.volumes.Objects().Get(ctx, key, objstore.Range{})
	if err == nil {
		err = record.Decode(text, Format, &r)
	}
	if err != nil {
		return r, fmt.Errorf("read the record of an image: %w", err)
	}
	return r, nil
}

func (s *Store) records(ctx context.Context) ([]nameRecord, error) {
	objects, err := s.volumes.Objects().List(ctx, s.volumes.Key(keyPrefix))
	if err != nil {
		return nil, fmt.Errorf("list the images: %w", err)
	}
	records := make([]nameRecord, len(objects))
	group, ctx := errgroup.WithContext(ctx)
	group.SetLimit(record.Readers)
	for i, object := range objects {
		group.Go(func() (err error) {
			if records[i], err = s.readRecord(ctx, object.Key); errors.Is(err, objstore.ErrNotFound) {
				return nil
			}
			return err
		})
	}
	err = group.Wait()
	return slices.DeleteFunc(records, func(r nameRecord) bool { return r.Name == "" }), err
}

// List lists the images in the order of their names.
func (s *Store) List(ctx context.Context) ([]model.Image, error) {
	records, err := s.records(ctx)
	images := []model.Image{}
	for _, r := range records {
		images = append(images, r.describe())
	}
	slices.SortFunc(images, func(a, b model.Image) int { return strings.Compare(a.Name, b.Name) })
	return images, err
}

var errBuiltIn = errcode.Errorf(errcode.Invalid, "the image %s is made of this host's busybox, and cannot be pulled, loaded or removed", boot.BusyboxHost)

// parseName returns what a caller's name stands for, if the policy allows it.
func (s *Store) parseName(given string) (oci.Name, error) {
	target, err := s.policy.Now().Image(given)
	if err != nil {
		return oci.Name{}, err
	} else if target == boot.BusyboxHost {
		return oci.Name{}, errBuiltIn
	}
	return oci.ParseName(target)
}

// lookUp is parseName, unless the store has an image that comes before the alias of its name.
func (s *Store) lookUp(ctx context.Context, given string) (oci.Name, error) {
	if own, err := oci.ParseName(given); err == nil && s.policy.Now().PrefersOwnImage(given) {
		if _, err := s.readRecord(ctx, s.key(own)); !errors.Is(err, objstore.ErrNotFound) {
			return own, err
		}
	}
	return s.parseName(given)
}

// Resolve returns what a name stands for. It pulls an image that the store lacks.
func (s *Store) Resolve(ctx context.Context, given string) (record.Image, error) {
	name, err := s.lookUp(ctx, given)
	if errors.Is(err, errBuiltIn) {
		return record.Image{}, nil
	} else if err != nil {
		return record.Image{}, err
	}
	r, found, err := s.findStored(ctx, name)
	if err == nil && !found {
		r, err = s.pull(ctx, name, false)
	}
	return r.Image, err
}

func (s *Store) findStored(ctx context.Context, name oci.Name) (r nameRecord, found bool, err error) {
	if r, err = s.readRecord(ctx, s.key(name)); err == nil {
		_, err = s.volumes.LiveHead(ctx, workspaceOf(r.Digest))
	}
	if errors.Is(err, objstore.ErrNotFound) || errors.Is(err, volume.ErrNotFound) {
		return r, false, nil
	}
	return r, err == nil, err
}

// Pull fetches an image, and makes its name stand for what its registry has now.
func (s *Store) Pull(ctx context.Context, given string) (model.Image, error) {
	name, err := s.lookUp(ctx, given)
	if err != nil {
		return model.Image{}, err
	}
	r, err := s.pull(ctx, name, true)
	return r.describe(), err
}

func (s *Store) pull(ctx context.Context, name oci.Name, refresh bool) (r nameRecord, err error) {
	defer func() {
		if err != nil {
			err = fmt.Errorf("pull the image %s: %w", name, err)
		}
	}()
	unlock, err := s.names.Lock(ctx, name.String())
	if err != nil {
		return r, err
	}
	defer unlock()
	if !refresh {
		if r, found, err := s.findStored(ctx, name); found || err != nil {
			return r, err
		}
	}
	anywhere, err := s.policy.Now().EgressOf(nil)
	if err != nil {
		return r, err
	}
	err = s.importing(ctx, func(ctx context.Context, dir string) error {
		pulled, err := oci.Pull(ctx, name, anywhere.Address)
		if err == nil {
			r, err = s.add(ctx, pulled, name, false, dir)
		}
		return err
	})
	return r, err
}

// importing runs a pull or a load with a scratch directory. If the daemon dies, the
// next one removes that.
func (s *Store) importing(ctx context.Context, do func(ctx context.Context, dir string) error) error {
	ctx, cancel := context.WithTimeoutCause(ctx, importTimeout, errcode.Errorf(errcode.Unavailable, "it took more than %v", importTimeout))
	defer cancel()
	defer context.AfterFunc(s.daemon, cancel)()
	if s.imports.Acquire(ctx, 1) != nil {
		return context.Cause(ctx)
	}
	defer s.imports.Release(1)
	dir, err := os.MkdirTemp(s.saved.Dir.Path, "image-")
	if err != nil {
		return err
	}
	return errors.Join(do(ctx, dir), os.RemoveAll(dir))
}

// Load adds the images of an archive, under the one name given or else their own.
func (s *Store) Load(ctx context.Context, src io.Reader, given string) (added []model.Image, err error) {
	if err := s.policy.Now().MayLoadImages(); err != nil {
		return nil, err
	} else if given != "" {
		if _, err := s.loadableName(given); err != nil {
			return nil, err
		}
	}
	err = s.importing(ctx, func(ctx context.Context, dir string) error {
		archive, err := oci.ReadArchive(ctx, src, dir)
		if err != nil {
			return fmt.Errorf("load the archive: %w", err)
		}
		defer archive.Close()
		names, err := s.namesIn(archive.Images, given)
		if err != nil {
			return err
		}
		for i, tagged := range archive.Images {
			for _, name := range names[i] {
				r, err := s.add(ctx, tagged.Image, name, true, dir)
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
func (s *Store) namesIn(images []oci.Tagged, given string) ([][]oci.Name, error) {
	names := make([][]oci.Name, len(images))
	for i, tagged := range images {
		switch {
		case given != "" && tagged.Digest() != images[0].Digest():
			return nil, errcode.Errorf(errcode.Invalid, "the archive holds several images, which cannot share a name; leave --name out")
		case given != "" && i > 0:
			continue
		case given != "":
			tagged.Names = []string{given}
		case len(tagged.Names) == 0:
			return nil, errcode.Errorf(errcode.Invalid, "the archive has no name for the image %s; give one with --name", tagged.Digest())
		}
		for _, text := range tagged.Names {
			name, err := s.loadableName(text)
			if err != nil {
				return nil, err
			}
			names[i] = append(names[i], name)
		}
	}
	return names, nil
}

func (s *Store) loadableName(given string) (oci.Name, error) {
	if s.policy.Now().PrefersOwnImage(given) {
		return oci.ParseName(given)
	}
	name, err := s.parseName(given)
	if err == nil && name.Pinned() {
		err = errcode.Errorf(errcode.Invalid, "only a registry can vouch for the digest in %s; give a name with a tag, with --name", name)
	}
	return name, err
}

// add names an image, whose disk it builds if the store has none.
func (s *Store) add(ctx context.Context, from *oci.Image, name oci.Name, loaded bool, dir string) (nameRecord, error) {
	r := nameRecord{Name: name.String(), Loaded: loaded}
	before, err := s.readRecord(ctx, s.key(name))
	if err != nil && !errors.Is(err, objstore.ErrNotFound) {
		return r, err
	}
	err = s.withLease(ctx, from.Digest(), func(image leasedImage) (err error) {
		if r.builtImage, err = image.build(ctx, from, dir); err != nil {
			return err
		}
		r.Added = time.Now().UTC()
		text, err := json.Marshal(r)
		if err == nil {
			_, err = s.volumes.Objects().Put(ctx, s.key(name), text, objstore.Condition{})
		}
		return err
	})
	if err == nil && before.Digest != "" && before.Digest != r.Digest {
		if err := s.dropIfUnnamed(ctx, before.Digest); err != nil {
			s.volumes.Log().Warn("cannot remove the disk that an image had before", "image", r.Name, "error", err)
		}
	}
	return r, err
}

// Remove forgets a name, and with the last one the disk and its templates. Sandboxes and
// checkpoints have forks of their own.
func (s *Store) Remove(ctx context.Context, given string) error {
	name, err := s.lookUp(ctx, given)
	if errcode.Of(err) == errcode.Forbidden {
		name, err = oci.ParseName(given) // what may no longer be used can still go
	}
	if err != nil {
		return err
	}
	r, err := s.readRecord(ctx, s.key(name))
	if errors.Is(err, objstore.ErrNotFound) {
		return errcode.Errorf(errcode.NotFound, "there is no image %s; `snapd image list` shows those that exist", name)
	} else if err != nil {
		return err
	}
	return s.withLease(ctx, r.Digest, func(leasedImage) error { return s.volumes.Objects().Delete(ctx, s.key(name)) })
}

func (s *Store) dropIfUnnamed(ctx context.Context, digest string) error {
	return s.withLease(ctx, digest, func(leasedImage) error { return nil })
}

// DropUnnamed deletes those of the workspaces that are an image's, but that no name stands for. A
// daemon leaves one if it dies during a pull, a load or a removal.
func (s *Store) DropUnnamed(ctx context.Context, heads []*volume.Head) error {
	records, err := s.records(ctx)
	if err != nil {
		return err
	}
	for _, h := range heads {
		hash, isImage := strings.CutPrefix(h.Name, workspaceOf(""))
		if !isImage || h.State != volume.Live || h.Lease != nil && h.Lease.Standing() ||
			slices.ContainsFunc(records, func(r nameRecord) bool { return workspaceOf(r.Digest) == h.Name }) {
			continue
		}
		// A pull that has begun meanwhile is not waited for.
		ctx, cancel := context.WithTimeout(ctx, s.saved.Workspaces.Lease)
		err = errors.Join(err, s.dropIfUnnamed(ctx, "sha256:"+hash))
		cancel()
	}
	return err
}

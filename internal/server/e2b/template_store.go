package e2b

import (
	"bytes"
	"cmp"
	"context"
	"encoding/json"
	"errors"
	"fmt"
	"maps"
	"slices"
	"strings"
	"sync"
	"time"

	"wsfs/internal/base/errcode"
	"wsfs/internal/base/keylock"
	"wsfs/internal/storage/objstore"
	"wsfs/internal/storage/stash"
	"wsfs/internal/storage/volume"
	"wsfs/sandbox"
	"wsfs/sandbox/model"
)

const (
	templatesFolder, logsFolder = "e2b/templates/", "e2b/logs/"

	maxTags = 256
	// maxUnfinished bounds the builds of a template that wait or run.
	maxUnfinished = 64
	// pastBuilds is how many finished builds without a tag stay listed, with their logs.
	pastBuilds = 20
	// replacedGrace is how long a build's checkpoint outlasts its last tag, for the creates under way.
	replacedGrace = time.Minute
	// maxTries bounds those of a write that other daemons keep overtaking.
	maxTries = 32
)

// The states of a build.
const (
	waiting  = "waiting"
	building = "building"
	ready    = "ready"
	failed   = "error"
)

// template is the record of one that is built here. It changes only by conditional PUT, so a build
// becomes ready and gets its tags in one step. Its JSON is a stored format.
type template struct {
	Format  int                 `json:"format"`
	Created time.Time           `json:"created"`
	Builds  []*templateBuild    `json:"builds"` // the oldest first
	Tags    map[string]tagEntry `json:"tags"`

	name string
	etag string // empty if the store has no record
}

type tagEntry struct {
	Build    string    `json:"build"`
	Assigned time.Time `json:"assigned"`
}

type templateBuild struct {
	ID        string    `json:"id"`
	Status    string    `json:"status"`
	Created   time.Time `json:"created"`
	Updated   time.Time `json:"updated"` // when it got its status
	CPUs      int       `json:"cpus"`
	MemoryMiB int       `json:"memory_mib"`
	DiskBytes int64     `json:"disk_bytes"`

	Wanted     []string      `json:"wanted,omitempty"`     // the tags that it gets once it is ready
	Checkpoint string        `json:"checkpoint,omitempty"` // set for as long as that may exist
	Untagged   time.Time     `json:"untagged,omitzero"`    // when it last lost a tag
	Start      startCommand  `json:"start,omitzero"`
	Failure    *buildFailure `json:"failure,omitempty"`
}

// startCommand is what a template that is built on this one inherits.
type startCommand struct {
	Command string `json:"command"`
	Ready   string `json:"ready"`
	User    string `json:"user"`
	Dir     string `json:"dir"`
}

type buildFailure struct {
	Message string `json:"message"`
	Step    string `json:"step,omitempty"` // its number, "base" or "finalize"
}

func (b *templateBuild) finished() bool { return b.Status == ready || b.Status == failed }

func (b *templateBuild) fail(why buildFailure) {
	b.Status, b.Updated, b.Failure, b.Wanted = failed, time.Now().UTC(), &why, nil
}

func (t *template) exists() bool { return len(t.Builds) > 0 }

func errNoTemplate(name string) error {
	return errcode.Errorf(errcode.NotFound, "template %.100q was not found", name)
}

// build returns nil if there is no such build.
func (t *template) build(id string) *templateBuild {
	if i := slices.IndexFunc(t.Builds, func(b *templateBuild) bool { return b.ID == id }); i >= 0 {
		return t.Builds[i]
	}
	return nil
}

// tagged returns the build with a tag, or nil. The ID of a build that has tags serves as one.
func (t *template) tagged(tag string) *templateBuild {
	if len(t.tagsOf(tag)) > 0 {
		return t.build(tag)
	}
	return t.build(t.Tags[tag].Build)
}

func (t *template) tagsOf(buildID string) []string {
	tags := []string{}
	for tag, entry := range t.Tags {
		if entry.Build == buildID {
			tags = append(tags, tag)
		}
	}
	slices.Sort(tags)
	return tags
}

func (t *template) untag(tags []string) {
	for _, tag := range tags {
		if b := t.build(t.Tags[tag].Build); b != nil {
			b.Untagged = time.Now().UTC()
		}
		delete(t.Tags, tag)
	}
}

// fits fails if the tags would be too many.
func (t *template) fits(tags []string) error {
	return checkTags(slices.Compact(slices.Sorted(slices.Values(slices.AppendSeq(slices.Clone(tags), maps.Keys(t.Tags))))))
}

func (t *template) tag(buildID string, tags []string) {
	t.untag(tags)
	for _, tag := range tags {
		t.Tags[tag] = tagEntry{buildID, time.Now().UTC()}
	}
}

// templateStore keeps the records of a namespace's templates, and frees what they no longer need.
// What their names stand for is in template.go.
type templateStore struct {
	manager *sandbox.Manager
	store   *volume.Store
	writing keylock.Locks // by a template's name; it only spares retries

	mu      sync.Mutex
	tidying map[string]bool // has the templates that a task will tidy; true if it is to do so once more
}

func newTemplateStore(manager *sandbox.Manager, store *volume.Store) *templateStore {
	return &templateStore{manager: manager, store: store, tidying: map[string]bool{}}
}

// get leaves into as it is if there is no such object.
func (s *templateStore) get(ctx context.Context, key string, into any) (text []byte, etag string, err error) {
	text, info, err := s.store.Objects().Get(ctx, s.store.Key(key), objstore.Range{})
	if errors.Is(err, objstore.ErrNotFound) {
		return nil, "", nil
	} else if err == nil {
		err = volume.DecodeVersioned(text, into)
	}
	if err != nil {
		return nil, "", fmt.Errorf("read %s: %w", key, err)
	}
	return text, info.ETag, nil
}

// read returns an empty template if there is none.
func (s *templateStore) read(ctx context.Context, name string) (t *template, err error) {
	t = &template{Format: 1, Created: time.Now().UTC(), Tags: map[string]tagEntry{}, name: name}
	if checkTemplateName(name) == nil {
		_, t.etag, err = s.get(ctx, templatesFolder+name, t)
	}
	return t, err
}

func (s *templateStore) names(ctx context.Context) (names []string, err error) {
	prefix := s.store.Key(templatesFolder)
	objects, err := s.store.Objects().List(ctx, prefix)
	for _, object := range objects {
		names = append(names, strings.TrimPrefix(object.Key, prefix))
	}
	return names, err
}

// update applies change, perhaps several times, and returns the result. A template without builds is not made.
func (s *templateStore) update(ctx context.Context, name string, change func(*template) error) (*template, error) {
	unlock, err := s.writing.Lock(ctx, name)
	if err != nil {
		return nil, err
	}
	defer unlock()
	for range maxTries {
		t, err := s.read(ctx, name)
		if err == nil {
			err = change(t)
		}
		if err != nil || t.etag == "" && !t.exists() {
			return t, err
		}
		text, err := json.Marshal(t)
		if err == nil {
			_, err = s.store.Objects().Put(ctx, s.store.Key(templatesFolder+name), text, objstore.Condition{ETag: t.etag, Absent: t.etag == ""})
		}
		if !errors.Is(err, objstore.ErrConflict) {
			return t, err
		}
		// The other writer may be this call, in a PUT whose reply was lost.
		if found, _, err := s.get(ctx, templatesFolder+name, new(template)); err != nil || bytes.Equal(found, text) {
			return t, err
		}
	}
	return nil, errcode.Errorf(errcode.Busy, "other calls keep changing template %s; try again", name)
}

// changeTags updates a template that was built here.
func (s *templateStore) changeTags(ctx context.Context, name string, tags []string, change func(*template) error) error {
	if err := checkTags(tags); err != nil || len(tags) == 0 {
		return cmp.Or(err, errcode.New(errcode.Invalid, "tags is empty"))
	}
	_, err := s.update(ctx, name, func(t *template) error {
		if !t.exists() {
			return fmt.Errorf("%w among those that were built here; a snapshot or an image takes no tags", errNoTemplate(name))
		}
		return change(t)
	})
	if err == nil {
		s.tidyLater(name)
	}
	return err
}

// addSnapshot makes a snapshot the build of a template, so that it takes the place of an earlier one in one step.
func (s *templateStore) addSnapshot(ctx context.Context, reference string, take func(checkpoint string) (model.Checkpoint, error)) (model.Checkpoint, error) {
	name, tag := splitTag(reference)
	if err := cmp.Or(checkTemplateName(name), checkTags([]string{tag})); err != nil {
		return model.Checkpoint{}, err
	}
	id := newBuildID()
	made, err := take(checkpointOfBuild(name, id))
	if err != nil {
		return made, err
	}
	_, err = s.update(context.WithoutCancel(ctx), name, func(t *template) error {
		if t.build(id) == nil {
			t.Builds = append(t.Builds, &templateBuild{
				ID: id, Status: ready, Created: made.Created, Updated: time.Now().UTC(),
				CPUs: made.CPUs, MemoryMiB: made.MemoryMiB, DiskBytes: made.DiskBytes, Checkpoint: made.Name,
			})
		}
		t.tag(id, []string{tag})
		return t.fits(nil)
	})
	if err != nil {
		s.manager.Go(func(ctx context.Context) { s.removeUnrecorded(ctx, name, id) })
	}
	s.tidyLater(name)
	return made, err
}

// removeUnrecorded removes the checkpoint of a build that its template turns out to lack. It waits
// first, since a write that has failed may still take effect.
func (s *templateStore) removeUnrecorded(ctx context.Context, name, buildID string) {
	var err error
	for range maxTries {
		select {
		case <-ctx.Done():
			return
		case <-time.After(replacedGrace):
		}
		var t *template
		if t, err = s.read(ctx, name); err == nil && t.build(buildID) == nil {
			err = s.removeCheckpoint(ctx, checkpointOfBuild(name, buildID))
		}
		if err == nil {
			return
		}
	}
	s.store.Log().Warn("cannot remove the checkpoint of a snapshot that failed", "checkpoint", checkpointOfBuild(name, buildID), "error", err)
}

// current reads a template, and marks its abandoned builds as failed.
func (s *templateStore) current(ctx context.Context, name string) (*template, error) {
	t, err := s.read(ctx, name)
	if err != nil {
		return nil, err
	}
	lapsed := map[string]string{} // their statuses
	for _, b := range t.Builds {
		if b.Status == waiting && time.Since(b.Updated) > stash.Life {
			lapsed[b.ID] = waiting
		} else if b.Status == building && time.Since(b.Updated) > buildLease {
			if log, err := s.readLog(ctx, b.ID); err != nil {
				return nil, err
			} else if time.Since(log.Alive) > buildLease {
				lapsed[b.ID] = building
			}
		}
	}
	if len(lapsed) == 0 {
		return t, nil
	}
	defer s.tidyLater(name)
	reasons := map[string]string{waiting: "the build was never started", building: errDaemonStopped.Error()}
	return s.update(ctx, name, func(t *template) error {
		for _, b := range t.Builds {
			if b.Status == lapsed[b.ID] {
				b.fail(buildFailure{Message: reasons[b.Status]})
			}
		}
		return nil
	})
}

// tidy removes the checkpoints of the builds that have had no tag for the time grace, and all but the
// last keep of those builds. Such a build never gets a tag again.
func (s *templateStore) tidy(ctx context.Context, name string, grace time.Duration, keep int) (*template, error) {
	t, err := s.current(ctx, name)
	if err != nil {
		return nil, err
	}
	freed, dropped := map[string]bool{}, map[string]bool{}
	for _, b := range slices.Backward(t.Builds) {
		if !b.finished() || len(t.tagsOf(b.ID)) > 0 || grace > 0 && time.Since(b.Untagged) < grace {
			continue
		}
		if b.Checkpoint != "" {
			if err := s.removeCheckpoint(ctx, b.Checkpoint); err != nil {
				return nil, err
			}
			freed[b.ID] = true
		}
		if keep--; keep < 0 {
			if err := s.removeLog(ctx, b.ID); err != nil {
				return nil, err
			}
			dropped[b.ID] = true
		}
	}
	if len(freed)+len(dropped) == 0 {
		return t, nil
	}
	return s.update(ctx, name, func(t *template) error {
		t.Builds = slices.DeleteFunc(t.Builds, func(b *templateBuild) bool { return dropped[b.ID] })
		for _, b := range t.Builds {
			if freed[b.ID] {
				b.Checkpoint, b.Start = "", startCommand{}
			}
		}
		return nil
	})
}

func (s *templateStore) removeCheckpoint(ctx context.Context, name string) error {
	if err := s.manager.Checkpoints().Remove(ctx, name); errcode.Of(err) != errcode.NotFound {
		return err
	}
	return nil
}

// tidyLater tidies a template once the grace has passed. If the daemon stops first, the template's next change does.
func (s *templateStore) tidyLater(name string) {
	s.mu.Lock()
	defer s.mu.Unlock()
	_, pending := s.tidying[name]
	if s.tidying[name] = pending; pending {
		return
	}
	s.manager.Go(func(ctx context.Context) {
		for again := true; again; {
			select {
			case <-ctx.Done():
				return
			case <-time.After(replacedGrace):
			}
			if _, err := s.tidy(ctx, name, replacedGrace, pastBuilds); err != nil && ctx.Err() == nil {
				s.store.Log().Warn("cannot remove the replaced builds of a template", "template", name, "error", err)
			}
			s.mu.Lock()
			if again, s.tidying[name] = s.tidying[name], false; !again {
				delete(s.tidying, name)
			}
			s.mu.Unlock()
		}
	})
}

// remove ends a template's builds, and deletes it. It may be repeated.
func (s *templateStore) remove(ctx context.Context, name string) error {
	_, err := s.update(ctx, name, func(t *template) error {
		clear(t.Tags)
		for _, b := range t.Builds {
			if !b.finished() {
				b.fail(buildFailure{Message: "the template was deleted"})
			}
		}
		return nil
	})
	if err != nil {
		return err
	} else if t, err := s.tidy(ctx, name, 0, 0); err != nil || t.exists() { // a new build has come meanwhile
		return err
	}
	return s.store.Objects().Delete(ctx, s.store.Key(templatesFolder+name))
}

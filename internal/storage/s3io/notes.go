package s3io

import (
	"cmp"
	"context"
	"crypto/rand"
	"encoding/json"
	"errors"
	"io"
	"os"
	"path/filepath"
	"sync"
	"time"

	"github.com/minio/minio-go/v7"
	"golang.org/x/sys/unix"

	"wsfs/internal/storage/objstore"
)

// A bucket does not say whose a multipart upload is, or whether anybody still works on it. So
// each of ours has a note, and only an upload whose note was abandoned is ever aborted.
//
// The note is a file in the state directory, which its process keeps locked. An upload that
// lasts also gets a copy of it in the store, which is renewed. That is for a host that never
// comes back.

const (
	noteFormat  = 1
	notesDir    = "uploads"
	maxNoteSize = 16 << 10

	// lastingAfter spares most uploads the store's note, and the sync of their own.
	lastingAfter = time.Second
	renewEvery   = time.Hour
	// abandonedAfter is for how long a note in the store must have gone unrenewed.
	abandonedAfter = 24 * time.Hour
	// forgetAfter ends the tries to abort an upload for which nobody has keys.
	forgetAfter = 30 * 24 * time.Hour
	// noteTimeout bounds each request about a note.
	noteTimeout = 5 * time.Second
)

// Notes says where the notes of multipart uploads are kept. The zero value keeps none.
type Notes struct {
	dir    string
	store  objstore.Store // may be nil
	prefix string         // of the notes in store
}

// LocalNotes keeps notes only in a state directory.
func LocalNotes(stateDir string) Notes { return Notes{dir: filepath.Join(stateDir, notesDir)} }

// Namespace is a part of a store, such as a *volume.Store.
type Namespace interface {
	Objects() objstore.Store
	Key(path string) string
}

// NotesIn keeps notes in a state directory and in a store.
func NotesIn(stateDir string, s Namespace) Notes {
	n := LocalNotes(stateDir)
	n.store, n.prefix = s.Objects(), s.Key(notesDir+"/")
	return n
}

// note names one multipart upload. It has no secret.
type note struct {
	Format int    `json:"format"`
	Bucket string `json:"bucket"`
	Key    string `json:"key"`
	Upload string `json:"upload"`
	// Place is the objstore.Config.ID of the bucket, which tells its server.
	Place    string `json:"place"`
	Endpoint string `json:"endpoint,omitempty"`
	Profile  string `json:"profile,omitempty"`
	Region   string `json:"region,omitempty"`
}

// Notebook keeps the notes of the uploads that are made with one configuration.
type Notebook struct {
	Notes
	cfg   objstore.Config
	swept sync.Once
}

// For returns the Notebook of a writer with these settings.
func (n Notes) For(cfg objstore.Config) *Notebook { return &Notebook{Notes: n, cfg: cfg} }

// SweepLocal aborts the uploads to the writer's server that dead processes have left on this
// host. Only its first call does anything. What fails is left to a later sweep.
func (b *Notebook) SweepLocal(ctx context.Context) {
	b.swept.Do(func() { b.sweepLocal(ctx, b.cfg, false) })
}

// keep writes the note of an upload. Call end once the upload is completed or aborted, or with
// false if it may still exist. A note that cannot be written does not stop the upload.
func (b *Notebook) keep(bucket, key, upload string) (end func(gone bool)) {
	if b == nil || b.dir == "" {
		return func(bool) {}
	}
	name, place := rand.Text(), b.cfg.Beside("s3://"+bucket, "", "").ID()
	data, _ := json.Marshal(note{noteFormat, bucket, key, upload, place, b.cfg.Endpoint, b.cfg.Profile, b.cfg.Region}) // strings cannot fail
	file := b.createLocked(name, data)

	ctx, cancel := context.WithCancel(context.Background())
	inStore := make(chan bool)
	go func() { inStore <- b.renew(ctx, name, data, file) }()
	var once sync.Once
	return func(gone bool) {
		once.Do(func() {
			cancel()
			if <-inStore && gone {
				b.deleteStored(context.Background(), name)
			}
			if file == nil {
				return
			}
			if gone {
				_ = os.Remove(file.Name()) // or else a sweep does
			}
			_ = file.Close()
		})
	}
}

// createLocked returns nil if it fails.
func (n Notes) createLocked(name string, data []byte) *os.File {
	_ = os.MkdirAll(n.dir, 0o700) // the open then fails
	file, err := os.OpenFile(filepath.Join(n.dir, name), os.O_WRONLY|os.O_CREATE|os.O_EXCL, 0o600)
	if err != nil {
		return nil
	}
	// A sweep may hold the lock for an instant. It leaves an empty note alone.
	if err = unix.Flock(int(file.Fd()), unix.LOCK_EX); err == nil {
		_, err = file.Write(data)
	}
	if err != nil {
		_, _ = os.Remove(file.Name()), file.Close()
		return nil
	}
	return file
}

// renew makes a note last beyond its host, until ctx ends. It reports whether the store may
// have it.
func (n Notes) renew(ctx context.Context, name string, data []byte, file *os.File) (inStore bool) {
	for wait := lastingAfter; ; {
		select {
		case <-ctx.Done():
			return inStore
		case <-time.After(wait):
		}
		if file != nil {
			_ = file.Sync() // as good as it gets
		}
		if wait = renewEvery; n.store != nil {
			inStore = true
			if _, err := n.store.Put(ctx, n.prefix+name, data, objstore.Condition{}); err != nil {
				wait = time.Minute
			}
		}
	}
}

func (n Notes) deleteStored(ctx context.Context, name string) {
	if n.store != nil {
		ctx, cancel := context.WithTimeout(ctx, noteTimeout)
		defer cancel()
		_ = n.store.Delete(ctx, n.prefix+name) // or else a sweep does
	}
}

// Sweep aborts the uploads of dead processes on this host, and of hosts that have been silent
// for a day. It logs in as own does, or with the profile that an upload was made with. An
// upload that it cannot abort is no error, and is left to a later sweep.
func (n Notes) Sweep(ctx context.Context, own objstore.Config) error {
	n.sweepLocal(ctx, own, true)
	return n.sweepStored(ctx, own, time.Now())
}

func (n Notes) sweepLocal(ctx context.Context, own objstore.Config, useProfiles bool) {
	if n.dir == "" {
		return
	}
	entries, _ := os.ReadDir(n.dir) // there may be none
	for _, e := range entries {
		file, err := os.Open(filepath.Join(n.dir, e.Name()))
		if err != nil {
			continue
		}
		if info, err := file.Stat(); err == nil && unix.Flock(int(file.Fd()), unix.LOCK_EX|unix.LOCK_NB) == nil {
			data, _ := io.ReadAll(io.LimitReader(file, maxNoteSize)) // a part of a note is none
			if abort(ctx, data, own, useProfiles) || time.Since(info.ModTime()) > forgetAfter {
				n.deleteStored(ctx, e.Name())
				_ = os.Remove(file.Name()) // or else the next sweep does
			}
		}
		_ = file.Close() // it was only read
	}
}

func (n Notes) sweepStored(ctx context.Context, own objstore.Config, now time.Time) error {
	if n.store == nil {
		return nil
	}
	listed, err := n.store.List(ctx, n.prefix)
	if err != nil {
		return err
	}
	for _, o := range listed {
		if now.Sub(o.Modified) < abandonedAfter {
			continue
		}
		data, current, err := n.store.Get(ctx, o.Key, objstore.Range{Length: maxNoteSize})
		if errors.Is(err, objstore.ErrNotFound) {
			continue
		} else if err != nil {
			return err
		}
		if age := now.Sub(current.Modified); age >= abandonedAfter && (abort(ctx, data, own, true) || age > forgetAfter) {
			if err := n.store.Delete(ctx, o.Key); err != nil {
				return err
			}
		}
	}
	return nil
}

// abort reports whether the upload that a note names is gone. The keys of own go only to
// its own server.
func abort(ctx context.Context, data []byte, own objstore.Config, useProfile bool) bool {
	var n note
	if json.Unmarshal(data, &n) != nil || n.Format != noteFormat || n.Place == "" || n.Upload == "" {
		return false
	}
	url := "s3://" + n.Bucket
	logins := []objstore.Config{own.Beside(url, "", "")}
	if theirs := own.Beside(url, n.Endpoint, n.Profile); useProfile && n.Profile != "" && !own.LendsLogin(theirs) {
		logins = append(logins, theirs)
	}
	for _, cfg := range logins {
		cfg.Region = cmp.Or(n.Region, cfg.Region)
		if cfg.ID() == n.Place && n.abortAs(ctx, cfg) {
			return true
		}
	}
	return false
}

func (n note) abortAs(ctx context.Context, cfg objstore.Config) bool {
	client, err := objstore.NewClient(cfg)
	if err != nil {
		return false
	}
	ctx, cancel := context.WithTimeout(ctx, noteTimeout)
	defer cancel()
	err = client.AbortMultipartUpload(ctx, n.Bucket, n.Key, n.Upload)
	return err == nil || hasCode(err, minio.NoSuchUpload) || hasCode(err, minio.NoSuchBucket)
}

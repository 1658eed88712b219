package client

import (
	"cmp"
	"context"
	"encoding/json"
	"errors"
	"fmt"
	"io"
	"math/rand/v2"
	"net/http"
	"net/url"
	"time"
)

// EventType says what a SandboxEvent or a FileChange reports. Later versions may add types.
type EventType string

// Both kinds of stream have these types.
const (
	EventPosition EventType = "position" // only a cursor; the first says that the stream has caught up
	EventMissed   EventType = "missed"   // something may be missing here, and Reason says why
)

// The types of a SandboxEvent.
const (
	EventState      EventType = "state"
	EventJobStart   EventType = "job-start"
	EventJobEnd     EventType = "job-end"
	EventSnapshot   EventType = "snapshot"
	EventRestore    EventType = "restore"
	EventMerge      EventType = "merge"
	EventCheckpoint EventType = "checkpoint"
	EventRollback   EventType = "rollback"
	EventUpdate     EventType = "update"
	EventDenied     EventType = "denied"
)

// The types of a FileChange.
const (
	FileCreated EventType = "create"
	FileWritten EventType = "write" // its content or its time of modification
	FileRemoved EventType = "remove"
	FileRenamed EventType = "rename"
	FileModeSet EventType = "mode" // its mode, owner or extended attributes
)

// CursorNow is the cursor that leaves out all that has happened so far.
const CursorNow = "now"

// SandboxEvent is something that has happened to a sandbox. Target and Reason may have a guest's
// text, and are not safe to print.
type SandboxEvent struct {
	Cursor string    `json:"cursor" doc:"A stream that starts here has what follows this event"`
	Time   time.Time `json:"time"`
	Type   EventType `json:"type" doc:"state, job-start, job-end, snapshot, restore, merge, checkpoint, rollback, update, denied, missed or position"`

	Sandbox   string `json:"sandbox,omitempty"`
	SandboxID string `json:"sandbox_id,omitempty"`
	Host      string `json:"host,omitempty" doc:"Where it happened"`

	State    State  `json:"state,omitempty" doc:"The new state, or removed"`
	Previous State  `json:"previous,omitempty" doc:"The state before; removed for a new sandbox"`
	Job      string `json:"job,omitempty"`
	ExitCode *int   `json:"exit_code,omitempty"`

	Actor   string `json:"actor,omitempty" doc:"Who was denied: guest, daemon, or a key's name"`
	Action  string `json:"action,omitempty" doc:"What was denied, as in the audit log"`
	Target  string `json:"target,omitempty" doc:"The snapshot, checkpoint, source of a merge, host or path"`
	Reason  string `json:"reason,omitempty"`
	Skipped int    `json:"skipped,omitempty" doc:"How many more denials this one stands for"`

	AllowEgress  string `json:"allow_egress,omitempty" doc:"For a denied connection or look-up, the entry that add_egress needs to allow it; absent if no entry would"`
	AllowSetting string `json:"allow_setting,omitempty" doc:"What the operator must add to the config to allow it, as a line of YAML; absent if that is not in the way"`
}

// EventOptions selects events. The zero value selects all that the namespace still has.
type EventOptions struct {
	Sandbox string
	Cursor  string // only those after it
	Follow  bool   // go on with new ones
}

// Events calls fn for what has happened to the namespace's sandboxes, on any daemon. With Follow it
// goes on until ctx ends or fn fails, and reconnects by itself.
func (c *Client) Events(ctx context.Context, opts EventOptions, fn func(SandboxEvent) error) error {
	s := resumable{client: c, path: route("events"), query: url.Values{}, cursor: opts.Cursor, endless: opts.Follow}
	if opts.Sandbox != "" {
		s.query.Set("sandbox", opts.Sandbox)
	}
	if opts.Follow {
		s.query.Set("follow", "true")
	}
	return readResumable(ctx, s, fn)
}

// FileChange is a change of one path in a sandbox's workspace. A Client puts the exact bytes into Path
// and From, which are not safe to print.
type FileChange struct {
	Cursor string    `json:"cursor" doc:"A watch of the same path that starts here has what follows this change"`
	Type   EventType `json:"type" doc:"create, write, remove, rename, mode, missed or position"`
	Path   string    `json:"path,omitempty" doc:"From the workspace's root"`
	From   string    `json:"from,omitempty" doc:"The path before a rename"`
	Dir    bool      `json:"dir,omitempty" doc:"It is a directory"`
	Reason string    `json:"reason,omitempty" doc:"Why changes were missed"`

	RawPath []byte `json:"path_base64,omitempty" doc:"The bytes of a path that is not UTF-8"`
	RawFrom []byte `json:"from_base64,omitempty" doc:"The bytes of from, if it is not UTF-8"`
}

// WatchOptions selects changes. The zero value selects those of the whole workspace from now on.
type WatchOptions struct {
	Path   string // a file or directory, from the workspace's root or the guest's; it need not exist
	Cursor string // begin after it
}

// Watch calls fn for the changes of a sandbox's workspace, until ctx ends, fn fails or the sandbox is
// removed. It reconnects by itself. Changes that follow each other closely arrive as their net effect.
func (c *Client) Watch(ctx context.Context, sandbox string, opts WatchOptions, fn func(FileChange) error) error {
	s := resumable{client: c, path: route("sandboxes", sandbox, "watch"), query: url.Values{}, cursor: opts.Cursor, endless: true}
	if opts.Path != "" {
		s.query.Set("path", opts.Path)
	}
	return readResumable(ctx, s, func(change FileChange) error {
		change.Path, change.From = cmp.Or(string(change.RawPath), change.Path), cmp.Or(string(change.RawFrom), change.From)
		return fn(change)
	})
}

// The waits before a stream is opened again.
const leastReconnect, mostReconnect = 100 * time.Millisecond, 5 * time.Second

// resumable is a stream whose lines have cursors.
type resumable struct {
	client  *Client
	path    string
	query   url.Values
	cursor  string
	endless bool
	placed  bool // it has had a position
}

// readResumable calls fn for each line, except a position that says nothing new. Once an endless
// stream has begun, it is opened again for as long as the failure may pass.
func readResumable[Line any](ctx context.Context, s resumable, fn func(Line) error) error {
	for wait, begun := leastReconnect, false; ; wait = min(2*wait, mostReconnect) {
		var refused error
		err := s.read(ctx, func(text json.RawMessage) bool {
			var line Line
			if refused = json.Unmarshal(text, &line); refused == nil {
				refused = fn(line)
			}
			wait, begun = leastReconnect, true
			return refused == nil
		})
		switch {
		case refused != nil:
			return refused
		case err == nil && !s.endless:
			return nil
		case ctx.Err() != nil:
			return context.Cause(ctx)
		case err != nil && (!s.endless || !begun || !mayPass(err)):
			return err
		}
		select {
		case <-time.After(wait/2 + rand.N(wait/2)):
		case <-ctx.Done():
			return context.Cause(ctx)
		}
	}
}

// mayPass reports whether a daemon, its store or a gateway is away, or the daemon has too many streams.
func mayPass(err error) bool {
	failure, reported := errors.AsType[*Error](err)
	return !reported || failure.Code == CodeLimit || failure.Status >= http.StatusBadGateway && failure.Status <= http.StatusGatewayTimeout
}

// read opens the stream once, and calls deliver while that returns true.
func (s *resumable) read(ctx context.Context, deliver func(json.RawMessage) bool) error {
	if s.cursor != "" {
		s.query.Set("cursor", s.cursor)
	}
	reply, err := s.client.send(ctx, http.MethodGet, s.path+"?"+s.query.Encode(), nil)
	if err != nil {
		return err
	}
	defer reply.Body.Close()
	for lines := json.NewDecoder(reply.Body); ; {
		var text json.RawMessage
		var line struct {
			Cursor string
			Type   EventType
			Error  *Error
		}
		if err := lines.Decode(&text); errors.Is(err, io.EOF) {
			return nil
		} else if err := cmp.Or(err, json.Unmarshal(text, &line)); err != nil {
			return fmt.Errorf("read snapd's reply: %w", err)
		} else if line.Error != nil {
			return line.Error
		}
		repeated := line.Type == EventPosition && s.placed && line.Cursor == s.cursor
		s.cursor, s.placed = line.Cursor, s.placed || line.Type == EventPosition
		if !repeated && !deliver(text) {
			return nil
		}
	}
}

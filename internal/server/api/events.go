package api

import (
	"context"
	"encoding/json"
	"errors"
	"fmt"
	"io"
	"net/http"
	"net/url"
	"time"

	"wsfs/client"
	"wsfs/internal/base/rawname"
	"wsfs/sandbox/model"
)

const (
	// holderRetry is how long a watch reads the store, before it tries again to reach the sandbox's holder.
	holderRetry = 10 * time.Second
	// holderSilence is how long that holder may send nothing.
	holderSilence = 3 * model.Heartbeat

	// lastWriteLimit is how long a reader that has stalled can hold up a daemon that stops. On a busy
	// host it must also leave time to tell the other readers why their streams end.
	lastWriteLimit = 1250 * time.Millisecond
)

type watchInput struct {
	Named
	Path   string `query:"path" maxLength:"4096" doc:"Only this file or directory, from the workspace's root or the guest's"`
	Cursor string `query:"cursor" doc:"Begin after the change that had this cursor; by default, now"`
}

func (s *server) eventRoutes() {
	type eventsInput struct {
		Sandbox string `query:"sandbox" doc:"Only those of the sandboxes that had this name"`
		Cursor  string `query:"cursor" doc:"Begin after the event that had this cursor, or with 'now' after the last; by default, with the oldest"`
		Follow  bool   `query:"follow" doc:"Go on with new events"`
	}
	lineStream(s, operation("read-events", http.MethodGet, "/events", "Stream what has happened to the namespace's sandboxes, on any daemon"), false,
		func(ctx context.Context, in *eventsInput, send func(client.SandboxEvent) error) error {
			entryOf(ctx).Sandbox = in.Sandbox
			ctx, done := s.untilStop(ctx)
			defer done()
			return s.Manager.Events(ctx, model.EventOptions(*in), func(e model.SandboxEvent) error { return send(toSandboxEvent(e)) })
		})
	lineStream(s, operation("watch-files", http.MethodGet, "/sandboxes/{name}/watch", "Stream the changes of a sandbox's workspace, without waking it"), false, s.watch)
}

// untilStop returns the context of a stream that may last for ever. When the daemon begins to stop, that
// ends, and a write that is blocked fails.
func (s *server) untilStop(ctx context.Context) (_ context.Context, done func()) {
	conn, ended := http.NewResponseController(callOf(ctx)), make(chan struct{})
	ctx, cancel := s.Manager.UntilStop(ctx)
	forget := context.AfterFunc(ctx, func() {
		defer close(ended)
		_ = conn.SetWriteDeadline(time.Now().Add(lastWriteLimit)) // or else the end of the server closes it
	})
	return ctx, func() {
		if !forget() {
			<-ended // the connection is not ours once the handler has returned
		}
		cancel()
	}
}

// watch passes on the stream of the daemon that runs the sandbox, which learns of changes first. While there
// is none, or it cannot be reached, this daemon reads the store. Cursors hold on both.
func (s *server) watch(ctx context.Context, in *watchInput, send func(client.FileChange) error) error {
	ctx, done := s.untilStop(ctx)
	defer done()
	var retryAt time.Time
	var sendErr error
	pass := func(change client.FileChange) error {
		in.Cursor, sendErr = change.Cursor, send(change)
		return sendErr
	}
	for sendErr == nil {
		opts := model.WatchOptions{Path: in.Path, Cursor: in.Cursor, HandOver: func() bool { return time.Now().After(retryAt) }}
		err := s.Manager.Watch(ctx, in.Name, opts, func(change model.FileChange) error { return pass(toFileChange(change)) })
		holder, elsewhere := errors.AsType[*model.HeldElsewhereError](err)
		if !elsewhere {
			return err
		} else if callOf(ctx).forwardedHere {
			return nil // the daemon that the caller has reached looks for the holder again
		}
		if err := s.daemon.peers.relayWatch(ctx, holder, in, pass); err != nil {
			s.log.Debug("a watch goes on from the store", "sandbox", in.Name, "error", err)
			retryAt = time.Now().Add(holderRetry)
		}
	}
	return sendErr
}

// relayWatch returns nil once the holder has passed some of the watch on, and has then ended it.
func (p *peers) relayWatch(ctx context.Context, holder *model.HeldElsewhereError, in *watchInput, pass func(client.FileChange) error) error {
	r := callOf(ctx).forwardable.r.WithContext(ctx)
	if err := p.greet(r, holder); err != nil {
		return err
	}
	to, err := ParseAdvertised(holder.URL)
	if err != nil {
		return err
	}
	to.Path, to.RawQuery = r.URL.Path, url.Values{"path": {in.Path}, "cursor": {in.Cursor}}.Encode()
	ctx, cancel := context.WithCancel(ctx)
	defer cancel()
	silence := time.AfterFunc(holderSilence, cancel)
	defer silence.Stop()
	request, err := http.NewRequestWithContext(ctx, http.MethodGet, to.String(), nil)
	if err != nil {
		return err
	}
	request.Header = http.Header{"Authorization": r.Header["Authorization"], daemonHeader: {sign(holder.Daemon)}, callerHeader: {r.RemoteAddr}}
	reply, err := p.transport(holder).RoundTrip(request)
	if err != nil {
		return err
	}
	defer reply.Body.Close()
	p.forwarded.Add(1)
	for lines, passed := json.NewDecoder(reply.Body), false; ; passed = true {
		var change client.FileChange
		if err := lines.Decode(&change); errors.Is(err, io.EOF) && passed {
			return nil
		} else if err != nil {
			return err
		} else if change.Cursor == "" {
			return fmt.Errorf("the daemon on %s has sent an error", holder.Host) // one that is the caller's arises here too
		}
		silence.Stop()
		if err := pass(change); err != nil {
			return err
		}
		silence.Reset(holderSilence)
	}
}

func toSandboxEvent(e model.SandboxEvent) client.SandboxEvent {
	return client.SandboxEvent{
		Cursor: e.Cursor, Time: e.Time, Type: client.EventType(e.Type), Sandbox: e.Sandbox, SandboxID: e.SandboxID, Host: e.Host,
		State: client.State(e.State), Previous: client.State(e.Previous), Job: e.Job, ExitCode: e.ExitCode,
		Actor: e.Actor, Action: e.Action, Target: e.Target, Reason: e.Reason, Skipped: e.Skipped,
		AllowEgress: e.AllowEgress, AllowSetting: e.AllowSetting,
	}
}

func toFileChange(c model.FileChange) client.FileChange {
	return client.FileChange{
		Cursor: c.Cursor, Type: client.EventType(c.Type), Path: c.Path, From: c.From, Dir: c.Dir, Reason: c.Reason,
		RawPath: rawname.Bytes(c.Path), RawFrom: rawname.Bytes(c.From),
	}
}

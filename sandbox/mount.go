package sandbox

import (
	"context"
	"errors"
	"fmt"
	"slices"
	"time"

	"wsfs/client"
	"wsfs/internal/fuseconn"
	"wsfs/internal/guestlink"
	"wsfs/internal/guestproto"
	"wsfs/internal/owner"
	"wsfs/internal/vfs"
	"wsfs/internal/volume"
)

const (
	workspacePath   = "/workspace"
	workspaceStream = guestproto.ControlStream + 1

	// notifyBatch is about how many bytes of notifications go in one call.
	notifyBatch = 64 << 10

	// handleGrace is far more than taking a request needs, unless it is blocked.
	handleGrace = time.Second
)

// mount is a workspace that the host serves to a guest. It is opened, attached
// once the VM is there, and listens for wsfs commands while the sandbox runs.
type mount struct {
	v         *vm
	stream    int
	path      string
	workspace string
	fs        *vfs.FS // without a Writer if read-only

	conn   *fuseconn.Conn
	relay  *guestlink.Relay
	server *owner.Server // nil unless listening
}

// savedMount is what a resume needs of a mount.
type savedMount struct {
	Pin     string             `json:"pin,omitempty"` // the snapshot of what the guest last saw
	FUSE    []byte             `json:"fuse"`
	Answers []guestlink.Answer `json:"answers,omitempty"`
}

// openMounts takes the leases of a sandbox's workspaces.
func (v *vm) openMounts(ctx context.Context, r record) error {
	mt := &mount{v: v, stream: workspaceStream, path: workspacePath, workspace: r.mounted()}
	if source, err := volume.ParseSpec(r.Workspace); err == nil && source.Snapshot != "" && r.fresh() {
		// A read-only sandbox gets a fork too, which outlives the snapshot.
		if err := v.m.store.Fork(ctx, source, mt.workspace); err != nil && !errors.Is(err, volume.ErrExists) {
			return err
		}
	}
	if r.ReadOnly {
		point, err := v.m.store.Resolve(ctx, volume.Spec{Workspace: mt.workspace})
		if err != nil {
			return err
		}
		mt.fs = vfs.At(v.m.store, point.Root)
	} else {
		var err error
		opts := volume.Options{Create: r.fresh(), Purpose: "sandbox " + r.Name, Lease: v.m.opts.Lease}
		mt.fs, err = vfs.Open(ctx, v.m.store, mt.workspace, vfs.Options{Options: opts, Quota: v.m.opts.WorkspaceQuota})
		if busy, ok := errors.AsType[*volume.BusyError](err); ok {
			return failure(client.CodeBusy, "its workspace is held by %s until %s, or for as long as that renews its lease; release it there",
				busy.Holder, busy.Until.Format(time.RFC3339))
		} else if err != nil {
			return err
		}
	}
	v.mounts = append(v.mounts, mt)
	return nil
}

// attach starts to serve a guest that has yet to mount, or with saved one that
// was paused, which it tells of all that has changed since.
func (mt *mount) attach(ctx context.Context, saved *savedMount) (err error) {
	opts := fuseconn.Options{Notify: mt.notify}
	var answers []guestlink.Answer
	if saved == nil {
		mt.conn, err = fuseconn.New(ctx, mt.fs, opts)
	} else {
		var pin volume.Snapshot
		if w := mt.fs.Writer(); w != nil {
			pin, err = w.FindSnapshot(ctx, saved.Pin)
		}
		if errors.Is(err, volume.ErrNotFound) {
			return failure(client.CodeIncompatible, "its workspace is not the one that it was paused with; "+
				"`snapd stop %s` gives up its memory, and `snapd start %[1]s` then boots its disks", mt.v.name)
		} else if err != nil {
			return err
		}
		answers = saved.Answers
		mt.conn, err = fuseconn.Resume(ctx, mt.fs, saved.FUSE, pin.Root, opts)
	}
	if err != nil {
		return err
	}
	mt.relay = guestlink.NewRelay(mt.conn.Handle, answers)
	mt.connect()
	return mt.conn.Invalidate(ctx)
}

func (mt *mount) connect() { mt.relay.Connect(dialer(mt.v.machine, mt.stream)) }

func (mt *mount) notify(ctx context.Context, messages [][]byte) error {
	var batch []byte
	for i, message := range messages {
		if batch = append(batch, message...); len(batch) < notifyBatch && i < len(messages)-1 {
			continue
		}
		err := mt.v.outlastPause(ctx, 0, func(ctx context.Context) error { return mt.v.guest.Notify(ctx, mt.stream, batch) })
		if errors.Is(err, guestlink.ErrClosed) {
			return nil // a guest that has ended caches nothing
		} else if err != nil {
			return err
		}
		batch = batch[:0]
	}
	return nil
}

// listen lets commands on this host reach the workspace. A sandbox is of use
// without that, so a failure is only logged.
func (mt *mount) listen() {
	if mt.server != nil || mt.fs.Writer() == nil {
		return
	}
	var err error
	if mt.server, err = owner.Serve(mt.fs, volume.Spec{Workspace: mt.workspace}, owner.Hooks{Around: mt.v.aroundCommand}); err != nil {
		mt.v.log.Error("commands will find the workspace busy", "error", err)
	}
}

// stopListening ends the commands under way. Those that come later wait for
// the workspace's lease, or read its last commit.
func (mt *mount) stopListening() {
	if mt.server != nil {
		mt.server.Close()
		mt.server = nil
	}
}

// detach stops serving a guest that is frozen and flushed, and commits and pins
// what it has seen. After that, or a failure, reattach undoes it.
func (mt *mount) detach(ctx context.Context) (*savedMount, error) {
	if err := mt.fs.Sync(ctx); err != nil {
		return nil, err
	}
	mt.stopListening()
	if err := mt.v.steps(ctx, mt.relay.Disconnect, mt.conn.Drain); err != nil {
		return nil, err
	}
	saved := &savedMount{FUSE: mt.conn.Save(), Answers: mt.relay.Answers()}
	w := mt.fs.Writer()
	if w == nil {
		return saved, nil
	}
	r := mt.v.claim.record()
	saved.Pin = volume.GeneratedName("pause")
	labels := map[string]string{"sandbox": r.Name, pinLabel: r.ID}
	_, err := w.Snapshot(ctx, volume.Snapshot{Name: saved.Pin, Kind: volume.KindPause, Labels: labels})
	return saved, err
}

// reattach serves the guest again. Nothing can have changed meanwhile, since
// the lease was held and no command let in.
func (mt *mount) reattach() {
	mt.connect()
	mt.listen()
}

// close commits the workspace and releases its lease.
func (mt *mount) close(ctx context.Context) error {
	mt.stopListening()
	if mt.relay != nil {
		mt.closeConn()
	}
	return mt.fs.Close(ctx)
}

// closeConn does not wait for the store. A request that waits for room among
// others that do holds the relay up, until closing the connection gives them up.
func (mt *mount) closeConn() {
	ctx, cancel := context.WithTimeout(context.Background(), handleGrace)
	defer cancel()
	if mt.relay.Disconnect(ctx) != nil {
		mt.conn.Close()
		_ = mt.relay.Disconnect(context.Background()) // fails only by its context
	}
	mt.conn.Close()
}

// pinLabel marks a pause's snapshot with the ID of its sandbox.
const pinLabel = "sandbox-id"

func (r *record) pins(s volume.Snapshot) bool {
	return s.Kind == volume.KindPause && s.Labels[pinLabel] == r.ID
}

// dropPins removes the snapshots of a sandbox's earlier pauses. One that stays
// only takes space, until the next call.
func (v *vm) dropPins(ctx context.Context) {
	r := v.claim.record()
	for _, mt := range v.mounts {
		if w := mt.fs.Writer(); w != nil {
			if err := removeSnapshots(ctx, w, r.pins); err != nil {
				v.log.Warn("cannot remove the snapshot of a pause", "error", err)
			}
		}
	}
}

// unpin is dropPins for a sandbox that does not run. It needs the workspace's
// lease only if there is a pin.
func (m *Manager) unpin(ctx context.Context, r record) error {
	head, err := m.store.ReadHead(ctx, r.mounted())
	if err != nil || head.State != volume.Live {
		return err
	}
	if all, err := m.store.Snapshots(ctx, head.Snapshots); err != nil || !slices.ContainsFunc(all, r.pins) {
		return err
	}
	w, err := m.store.Open(ctx, r.mounted(), volume.Options{Purpose: "sandbox " + r.Name})
	if err != nil {
		return fmt.Errorf("remove the snapshot of its pause: %w", err)
	}
	return errors.Join(removeSnapshots(ctx, w, r.pins), w.Close(ctx))
}

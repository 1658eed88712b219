package sandbox

import (
	"context"
	"errors"
	"fmt"
	"slices"
	"strings"

	"wsfs/client"
	"wsfs/internal/base/errcode"
	"wsfs/internal/guest/link"
	"wsfs/internal/guest/proto"
)

const defaultRoot = "/workspace"

// mount is something that the host provides at a path in the guest: the
// workspace, served or bridged, or a bucket.
type mount interface {
	site() site

	// attach makes the mount in a guest that has just booted. With saved, it
	// serves a restored guest again, which may ask nothing of other mounts yet.
	attach(ctx context.Context, saved *savedMount) error

	// adopt serves a guest that a dead daemon served.
	adopt(ctx context.Context) error

	// catchUp shows a restored guest what changed while it was paused, and an adopted
	// one what it was not told. All the mounts are served, and a restored guest's
	// jobs are frozen.
	catchUp(ctx context.Context) error

	// collect fetches what only the guest has, before a pause, a fork or a clean
	// end. All the mounts are served, and the jobs are frozen or have ended.
	collect(ctx context.Context) error

	// detach stops serving a guest that is frozen and flushed, and commits. After
	// that, or its failure, reattach undoes it.
	detach(ctx context.Context) (*savedMount, error)
	reattach(ctx context.Context) error

	// finish stores what the host holds for a guest that was ended on purpose.
	finish(ctx context.Context) error

	// close frees the mount of a VM that has ended, attached or not.
	close()
}

// site is where a mount is.
type site struct {
	path     string
	stream   int
	readOnly bool
}

// beneath returns the site's path relative to dir, if it lies there.
func (s site) beneath(dir string) (string, bool) { return strings.CutPrefix(s.path, dir+"/") }

// savedMount is what a resume needs of a mount.
type savedMount struct {
	Pin     string        `json:"pin,omitempty"` // the snapshot of what the guest last saw
	FUSE    []byte        `json:"fuse,omitempty"`
	Answers []link.Answer `json:"answers,omitempty"`
	Files   []string      `json:"files,omitempty"` // in the mount's directory
}

// plan is a sandbox's mounts, outermost first. The workspace has no source.
func (r *record) plan() []client.Mount {
	plan := slices.Clone(r.Mounts)
	if r.hasWorkspace() {
		plan = append(plan, client.Mount{Path: r.root(), ReadOnly: r.ReadOnly})
	}
	slices.SortFunc(plan, func(a, b client.Mount) int { return strings.Compare(a.Path, b.Path) })
	return plan
}

func siteOf(index int, m client.Mount) site {
	return site{path: m.Path, stream: proto.ControlStream + 1 + index, readOnly: m.ReadOnly}
}

// mountPoints returns where others are mounted beneath dir, relative to it.
func (r *record) mountPoints(dir string) (points []string) {
	for _, m := range r.plan() {
		if point, ok := (site{path: m.Path}).beneath(dir); ok {
			points = append(points, point)
		}
	}
	return points
}

// makeMounts fills v.mounts. Nothing is served until they are attached.
func (v *vm) makeMounts(r record) {
	v.user = r.Account
	for i, m := range r.plan() {
		at := siteOf(i, m)
		switch {
		case m.Source != "":
			v.mounts = append(v.mounts, &bucketMount{relayed: relayed{v: v, at: at}, opts: v.m.bucketOptions(r, i, v.dir)})
		case r.ModeInUse == client.Bridge:
			b := newBridge(v, at)
			v.mounts, v.workspace.around = append(v.mounts, b), b.aroundCommand
		default:
			s := &servedWorkspace{relayed: relayed{v: v, at: at}}
			v.mounts, v.workspace.around = append(v.mounts, s), s.aroundCommand
		}
	}
}

// chooseMode settles how a guest that has just booted gets its workspace.
func (v *vm) chooseMode(r record, has proto.Features) (client.WorkspaceMode, error) {
	switch {
	case !has.FUSE && (r.Mode == client.FUSE || len(r.Mounts) > 0 || len(v.m.readOnlyPaths(r)) > 0):
		return "", errcode.Errorf(errcode.Incompatible, "this host's guest kernel has no FUSE, which bucket mounts, read-only paths and "+
			"--workspace-mode fuse need; give `snapd setup` a kernel that has it")
	case v.noBridge && has.FUSE:
		v.claim.notify("the workspace does not fit the free space of the root disk, so it is served by FUSE; " +
			"to bridge it again, remove files from the disk, then stop and start the sandbox")
		return client.FUSE, nil
	case r.Mode != "" || !r.hasWorkspace():
		return r.Mode, nil
	case has.FUSE && r.ModeInUse != client.Bridge: // a bridge's disk may have writes that the workspace lacks
		return client.FUSE, nil
	}
	return client.Bridge, nil
}

// park moves the mounts beneath dir aside in the guest, innermost first, so that
// its tree can be read or replaced without them. The jobs must be frozen until
// unpark has brought them back in reverse order, which follows a failure too.
func (v *vm) park(ctx context.Context, dir string) (unpark func() error, err error) {
	var parked []site
	unpark = func() (err error) {
		for _, at := range slices.Backward(parked) {
			// This outlives the caller, but not a shutdown that has been given up.
			err = errors.Join(err, v.stage("put back "+at.path, func() error {
				return v.steps(v.m.ctx, func(ctx context.Context) error { return v.guest.Unpark(ctx, at.stream) })
			}))
		}
		return err
	}
	for _, mt := range slices.Backward(v.mounts) {
		at := mt.site()
		if _, nested := at.beneath(dir); !nested {
			continue
		}
		parked = append(parked, at)
		err := v.stage("take off "+at.path, func() error {
			return v.steps(ctx, func(ctx context.Context) error { return v.guest.Park(ctx, at.stream) })
		})
		if err != nil {
			return unpark, err
		}
	}
	return unpark, nil
}

// withoutNested runs do while the mounts beneath dir are parked. A failure to
// bring one back is reported first.
func (v *vm) withoutNested(ctx context.Context, dir string, do func() error) error {
	unpark, err := v.park(ctx, dir)
	if err == nil {
		err = do()
	}
	return errors.Join(unpark(), err)
}

// eachMount runs a stage for each mount, outermost first, until one fails.
func (v *vm) eachMount(ctx context.Context, verb string, do func(mount, context.Context) error) error {
	for _, mt := range v.mounts {
		if err := v.stage(fmt.Sprintf("%s %s", verb, mt.site().path), func() error { return do(mt, ctx) }); err != nil {
			return err
		}
	}
	return nil
}

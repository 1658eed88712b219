package csi

import (
	"bytes"
	"cmp"
	"context"
	"encoding/json"
	"fmt"
	"maps"
	"os/exec"
	"path/filepath"
	"strconv"
	"strings"
	"syscall"

	pb "github.com/container-storage-interface/spec/lib/go/csi"
	"google.golang.org/grpc/codes"
	"google.golang.org/grpc/status"

	"wsfs/internal/cli"
	"wsfs/internal/fuse/device"
	"wsfs/internal/storage/volume"
	"wsfs/snapshot"
)

type node struct {
	pb.UnimplementedNodeServer
	store       *volume.Store
	id, program string
	gc          snapshot.AutoGC
	locks       tryLocks // on volume IDs, and on the paths being measured
}

// canonical returns a request's path as it appears in the mount table, even if the directory does
// not exist yet.
func canonical(what, path string) (string, error) {
	if path == "" {
		return "", required(what, path)
	} else if !filepath.IsAbs(path) {
		return "", invalid("%s %.200q is not absolute", what, path)
	}
	path = filepath.Clean(path)
	parent, err := device.Canonical(filepath.Dir(path))
	if err != nil {
		return "", err
	}
	return device.Canonical(filepath.Join(parent, filepath.Base(path)))
}

// condition is the state of a volume's mount at a path.
type condition int

const (
	absent condition = iota
	dead
	alive
)

// inspect returns the state of volume id's mount at path. It fails if another volume is mounted
// there.
func inspect(id, path string) (condition, error) {
	switch m, err := device.Find(path); {
	case m == nil:
		return absent, err
	case m.Source != id:
		return absent, status.Errorf(codes.AlreadyExists, "%s is a mount of %s, not of %s", path, m.Source, id)
	case device.Dead(path):
		return dead, nil
	}
	return alive, nil
}

func (n *node) NodeStageVolume(ctx context.Context, req *pb.NodeStageVolumeRequest) (*pb.NodeStageVolumeResponse, error) {
	path, badPath := canonical("the staging path", req.StagingTargetPath)
	use, badUse := parseCapability(req.VolumeCapability)
	parameters, badParameter := parseParameters(req.VolumeContext)
	spec, badID := parseID(req.VolumeId)
	if err := cmp.Or(required("the volume ID", req.VolumeId), badPath, badUse, badParameter, badID); err != nil {
		return nil, err
	}
	release, err := n.locks.take(req.VolumeId)
	if err != nil {
		return nil, err
	}
	defer release()
	v := &staged{Volume: req.VolumeId, Path: path, ReadOnly: use.readOnly() || spec.Snapshot != "", Parameters: parameters, Targets: map[string]access{}}
	old, err := n.load(v.Volume)
	if err != nil {
		return nil, err
	}
	if old != nil {
		if old.Path == v.Path && old.ReadOnly == v.ReadOnly && maps.Equal(old.Parameters, v.Parameters) {
			v = old
		} else if there, _ := inspect(old.Volume, old.Path); there != absent {
			return nil, status.Errorf(codes.AlreadyExists, "volume %s is staged on %s in another way: unstage it first", old.Volume, old.Path)
		}
	}
	err = n.mount(ctx, v)
	// The orchestrator does not unstage a volume whose staging failed, so clean up here.
	if there, _ := inspect(v.Volume, v.Path); err != nil && there == absent && old == nil && v.Journal == 0 {
		_ = n.forget(v) // it may not have been saved yet
	}
	return &pb.NodeStageVolumeResponse{}, err
}

// mount makes sure that the volume has a live mount on its staging path. The caller holds the
// volume's lock.
func (n *node) mount(ctx context.Context, v *staged) error {
	there, err := inspect(v.Volume, v.Path)
	if err != nil || there == alive && (v.ReadOnly || v.Journal != 0) {
		return err
	}
	// Check that the volume exists, because `wsfs mount` would create an empty one.
	_, made, err := findVolume(ctx, n.store, v.Volume)
	if err != nil {
		return err
	}
	if err := n.save(v); err != nil {
		return err
	}
	if there != alive {
		args := []string{"mount", v.Volume, v.Path, "--read-only=" + strconv.FormatBool(v.ReadOnly), "--gc-every=" + n.gc.Every.String(), "--gc-grace=" + n.gc.Grace.String()}
		for flag, value := range v.Parameters {
			// Only a read-only mount of a workspace can follow. Others ignore the parameter.
			if flag != "follow" || v.ReadOnly && !strings.Contains(v.Volume, "@") {
				args = append(args, "--"+flag+"="+value)
			}
		}
		if made != nil && made.Bytes > 0 {
			args = append(args, "--quota="+strconv.FormatInt(made.Bytes, 10))
		}
		if err := n.wsfs(ctx, args...); err != nil {
			return err
		}
		n.store.Log().Info("mounted a volume", "volume", v.Volume, "path", v.Path, "read_only", v.ReadOnly)
	}
	if v.ReadOnly {
		return nil
	}
	h, err := n.store.LiveHead(ctx, v.Volume)
	if err != nil {
		return err
	}
	v.Journal = h.Journal
	return n.save(v)
}

// NodeUnstageVolume succeeds only once the store has everything that was written.
func (n *node) NodeUnstageVolume(ctx context.Context, req *pb.NodeUnstageVolumeRequest) (*pb.NodeUnstageVolumeResponse, error) {
	path, err := canonical("the staging path", req.StagingTargetPath)
	if err = cmp.Or(required("the volume ID", req.VolumeId), err); err != nil {
		return nil, err
	}
	release, err := n.locks.take(req.VolumeId)
	if err != nil {
		return nil, err
	}
	defer release()
	v, err := n.load(req.VolumeId)
	if err != nil {
		return nil, err
	}
	noted := v != nil && v.Path == path
	if !noted {
		v = &staged{Volume: req.VolumeId, Path: path}
	}
	for target := range v.Targets {
		if there, _ := inspect(v.Volume, target); there == alive {
			return nil, status.Errorf(codes.FailedPrecondition, "volume %s is still published on %s: unpublish it first", v.Volume, target)
		}
	}
	if there, err := inspect(v.Volume, path); err != nil && status.Code(err) != codes.AlreadyExists {
		return nil, err
	} else if there != absent {
		if err := n.wsfs(ctx, "unmount", path); err != nil {
			return nil, err
		}
		n.store.Log().Info("unmounted a volume", "volume", v.Volume, "path", path)
	}
	if err := n.storeJournal(ctx, v); err != nil || !noted {
		return &pb.NodeUnstageVolumeResponse{}, err
	}
	return &pb.NodeUnstageVolumeResponse{}, n.forget(v)
}

// storeJournal commits the journal that a dead mount left behind, and fails until that is possible.
func (n *node) storeJournal(ctx context.Context, v *staged) error {
	if err := n.store.Replay(ctx, v.Volume); err != nil || v.Journal == 0 {
		return err
	}
	// A host whose name has changed, as a new pod's does, has to wait for its own old lease to
	// expire.
	h, err := n.store.ReadHead(ctx, v.Volume)
	if err == nil && h.State == volume.Live && h.Journal == v.Journal && h.Lease != nil && h.Lease.Standing() {
		return status.Errorf(codes.Unavailable, "the journal of volume %s cannot be stored before the lease of %s has ended: try again", v.Volume, h.Lease.Holder)
	}
	return err
}

// wsfs runs the wsfs program with the driver's store and state directory.
func (n *node) wsfs(ctx context.Context, args ...string) error {
	cfg := n.store.Config()
	cmd := exec.CommandContext(ctx, n.program, append(args, "--json",
		"--store="+cfg.Store.URL, "--endpoint="+cfg.Store.Endpoint, "--region="+cfg.Store.Region, "--sse="+cfg.Store.SSE,
		"--namespace="+cfg.Namespace, "--state-dir="+cfg.StateDir, "--cache-size="+strconv.FormatInt(cfg.CacheSize, 10))...)
	var stderr bytes.Buffer
	cmd.Stderr, cmd.WaitDelay = &stderr, stopLimit
	cmd.Cancel = func() error { return cmd.Process.Signal(syscall.SIGTERM) }
	out, err := cmd.Output()
	var result struct{ Error *cli.Failure }
	switch {
	case err == nil:
		return nil
	case ctx.Err() != nil:
		return ctx.Err()
	case json.Unmarshal(out, &result) == nil && result.Error != nil:
		return result.Error
	}
	return fmt.Errorf("wsfs %s: %w: %s", args[0], err, strings.TrimSpace(stderr.String()))
}

package csi

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"os"

	pb "github.com/container-storage-interface/spec/lib/go/csi"
	"golang.org/x/sys/unix"
	"google.golang.org/grpc/codes"
	"google.golang.org/grpc/status"

	"wsfs/internal/fuse/device"
)

func (n *node) NodePublishVolume(ctx context.Context, req *pb.NodePublishVolumeRequest) (*pb.NodePublishVolumeResponse, error) {
	target, badTarget := canonical("the target path", req.TargetPath)
	use, badUse := parseCapability(req.VolumeCapability)
	path, badPath := canonical("the staging path", req.StagingTargetPath)
	if err := cmp.Or(required("the volume ID", req.VolumeId), badTarget, badUse, badPath); err != nil {
		return nil, err
	} else if target == path {
		return nil, invalid("the target path is the staging path")
	}
	if req.Readonly {
		use.Attributes |= unix.MOUNT_ATTR_RDONLY
	}
	release, err := n.locks.take(req.VolumeId)
	if err != nil {
		return nil, err
	}
	defer release()
	v, err := n.load(req.VolumeId)
	if err != nil {
		return nil, err
	} else if v == nil || v.Path != path {
		if _, _, err := findVolume(ctx, n.store, req.VolumeId); err != nil {
			return nil, err
		}
		return nil, status.Errorf(codes.FailedPrecondition, "volume %s is not staged on %s: stage it first", req.VolumeId, path)
	}
	for other, itsUse := range v.Targets {
		there, _ := inspect(v.Volume, other)
		switch {
		case there == absent:
			delete(v.Targets, other)
		case other == target && itsUse != use:
			return nil, status.Errorf(codes.AlreadyExists, "volume %s is published on %s in another way: unpublish it first", v.Volume, target)
		case other != target && (use.Alone || itsUse.Alone):
			return nil, status.Errorf(codes.FailedPrecondition, "volume %s is for one pod at a time, and is published on %s", v.Volume, other)
		}
	}
	if err := n.mount(ctx, v); err != nil {
		return nil, err
	}
	v.Targets[target] = use
	if err := n.save(v); err != nil {
		return nil, err
	}
	return &pb.NodePublishVolumeResponse{}, v.bind(target)
}

// bind makes sure that the mount on the staging path is visible at target.
func (v *staged) bind(target string) error {
	there, err := inspect(v.Volume, target)
	if err != nil || there == alive {
		return err
	}
	// Set the attributes before attaching the mount, because a remount would not reach its copies
	// outside this container. Make the mount private, or a mount that later covers it would
	// propagate to the other targets with this target's attributes.
	tree, err := copyMount(v.Path)
	if err == nil {
		defer tree.close()
		err = unix.MountSetattr(int(tree), "", unix.AT_EMPTY_PATH, &unix.MountAttr{Attr_set: v.Targets[target].Attributes, Propagation: unix.MS_PRIVATE})
	}
	if err != nil {
		return fmt.Errorf("bind %s, which needs Linux 5.12 and the capability SYS_ADMIN: %w", v.Path, err)
	}
	// The mount may die or be removed at any moment.
	var st unix.Statfs_t
	if err := unix.Fstatfs(int(tree), &st); err != nil || st.Type != unix.FUSE_SUPER_MAGIC {
		return status.Errorf(codes.Unavailable, "the mount of volume %s on %s has ended: try again", v.Volume, v.Path)
	}
	if there == dead {
		err = replaceDead(v.Volume, target, tree)
	} else if err = os.MkdirAll(target, 0o750); err == nil {
		err = tree.attach(target)
	}
	if err != nil {
		return fmt.Errorf("publish volume %s on %s: %w", v.Volume, target, err)
	}
	return nil
}

func (n *node) NodeUnpublishVolume(_ context.Context, req *pb.NodeUnpublishVolumeRequest) (*pb.NodeUnpublishVolumeResponse, error) {
	target, err := canonical("the target path", req.TargetPath)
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
	} else if v != nil && v.Path == target {
		return nil, invalid("the target path is the staging path")
	}
	for { // a repair may have had to cover a dead mount
		if there, err := inspect(req.VolumeId, target); err != nil {
			return nil, err
		} else if there == absent {
			break
		}
		// Detaching loses nothing, because the mount on the staging path remains.
		if err := device.Unmount(target, true); err != nil {
			return nil, err
		}
	}
	if err := unix.Rmdir(target); err != nil && !errors.Is(err, unix.ENOENT) {
		return nil, fmt.Errorf("remove %s: %w", target, err)
	}
	if v != nil {
		delete(v.Targets, target)
		err = n.save(v)
	}
	return &pb.NodeUnpublishVolumeResponse{}, err
}

func (n *node) NodeGetVolumeStats(_ context.Context, req *pb.NodeGetVolumeStatsRequest) (*pb.NodeGetVolumeStatsResponse, error) {
	if err := required("the volume ID", req.VolumeId, "the volume path", req.VolumePath); err != nil {
		return nil, err
	}
	path, err := device.Canonical(req.VolumePath)
	if err != nil {
		return nil, err
	}
	release, err := n.locks.take(path)
	if err != nil {
		return nil, err
	}
	defer release()
	if there, _ := inspect(req.VolumeId, path); there == absent {
		return nil, status.Errorf(codes.NotFound, "volume %.200q is not mounted on %.200q", req.VolumeId, path)
	}
	var st unix.Statfs_t
	if err := unix.Statfs(path, &st); err != nil {
		return nil, status.Errorf(codes.Unavailable, "the mount of volume %s has died, and is not repaired yet: %v", req.VolumeId, err)
	}
	usage := func(unit pb.VolumeUsage_Unit, size int64, total, free uint64) *pb.VolumeUsage {
		return &pb.VolumeUsage{Unit: unit, Total: int64(total) * size, Available: int64(free) * size, Used: int64(total-free) * size}
	}
	return &pb.NodeGetVolumeStatsResponse{Usage: []*pb.VolumeUsage{
		usage(pb.VolumeUsage_BYTES, st.Bsize, st.Blocks, st.Bavail), usage(pb.VolumeUsage_INODES, 1, st.Files, st.Ffree),
	}}, nil
}

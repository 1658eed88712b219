package csi

import (
	"context"
	"errors"
	"strings"

	pb "github.com/container-storage-interface/spec/lib/go/csi"
	"google.golang.org/grpc/codes"
	"google.golang.org/grpc/status"
	"google.golang.org/protobuf/types/known/timestamppb"

	"wsfs/fs"
	"wsfs/internal/storage/volume"
	"wsfs/snapshot"
)

// snapshotName is the name of every snapshot that the driver takes. Each is taken in a new fork of
// the volume, because forking does not need the lease that the volume's node holds, and a fork
// outlives the volume.
const snapshotName = "csi"

func parseSnapshotID(id string) (volume.Spec, error) {
	spec, err := parseID(id)
	if err == nil && spec.Snapshot == "" {
		err = status.Errorf(codes.NotFound, "%s is not a snapshot: give WORKSPACE@SNAPSHOT", id)
	}
	return spec, err
}

func (r *record) snapshot() *pb.Snapshot {
	return &pb.Snapshot{
		SnapshotId: r.workspace + "@" + snapshotName, SourceVolumeId: r.Source,
		SizeBytes: r.Bytes, CreationTime: timestamppb.New(r.Created), ReadyToUse: true,
	}
}

func (c *controller) CreateSnapshot(ctx context.Context, req *pb.CreateSnapshotRequest) (*pb.CreateSnapshotResponse, error) {
	if err := required("the name", req.Name, "the source volume ID", req.SourceVolumeId); err != nil {
		return nil, err
	} else if _, err := parseID(req.SourceVolumeId); err != nil {
		return nil, err
	}
	for key := range req.Parameters {
		if !addedByKubernetes(key) {
			return nil, invalid("parameter %.60q: a snapshot takes none", key)
		}
	}
	s := (*fs.Store)(c.store)
	r, err := c.provide(ctx, snapshots, record{Name: req.Name, Source: req.SourceVolumeId}, func(r *record, exists bool) error {
		if !exists {
			if err := snapshot.ForkUnrelated(ctx, s, r.Source, r.workspace); err != nil {
				return err
			}
		}
		if _, err := snapshot.Create(ctx, s, r.workspace, snapshotName, nil); err != nil && !errors.Is(err, fs.ErrExists) {
			return err
		}
		taken, err := c.store.Resolve(ctx, volume.Spec{Workspace: r.workspace, Snapshot: snapshotName})
		r.Bytes = taken.Root.Bytes
		return err
	})
	if err != nil {
		return nil, err
	}
	return &pb.CreateSnapshotResponse{Snapshot: r.snapshot()}, nil
}

func (c *controller) DeleteSnapshot(ctx context.Context, req *pb.DeleteSnapshotRequest) (*pb.DeleteSnapshotResponse, error) {
	err := required("the snapshot ID", req.SnapshotId)
	if workspace, ok := strings.CutSuffix(req.SnapshotId, "@"+snapshotName); ok {
		err = c.discard(ctx, snapshots, workspace)
	}
	return &pb.DeleteSnapshotResponse{}, err
}

func (c *controller) ListSnapshots(ctx context.Context, req *pb.ListSnapshotsRequest) (*pb.ListSnapshotsResponse, error) {
	wanted := func(source string) bool { return req.SourceVolumeId == "" || req.SourceVolumeId == source }
	reply := &pb.ListSnapshotsResponse{}
	if req.SnapshotId != "" {
		one, err := c.findSnapshot(ctx, req.SnapshotId)
		if one != nil && wanted(one.SourceVolumeId) {
			reply.Entries = append(reply.Entries, &pb.ListSnapshotsResponse_Entry{Snapshot: one})
		} else if err != nil && statusOf(err).Code() != codes.NotFound {
			return nil, err
		}
		return reply, nil
	}
	found, next, err := c.page(ctx, snapshots, req.StartingToken, req.MaxEntries, func(r *record) bool { return wanted(r.Source) })
	reply.NextToken = next
	for _, r := range found {
		reply.Entries = append(reply.Entries, &pb.ListSnapshotsResponse_Entry{Snapshot: r.snapshot()})
	}
	return reply, err
}

// findSnapshot describes a snapshot, whether or not the driver took it. It returns nil if the
// workspace has none of that name.
func (c *controller) findSnapshot(ctx context.Context, id string) (*pb.Snapshot, error) {
	spec, err := parseSnapshotID(id)
	if err != nil {
		return nil, err
	}
	all, err := snapshot.List(ctx, (*fs.Store)(c.store), spec.Workspace)
	if err != nil {
		return nil, err
	}
	for _, info := range all {
		if info.Name != spec.Snapshot {
			continue
		}
		r, err := readRecord(ctx, c.store, snapshots, spec.Workspace)
		if err != nil {
			return nil, err
		} else if r != nil && r.ID != 0 && spec.Snapshot == snapshotName {
			return r.snapshot(), nil
		}
		return &pb.Snapshot{
			SnapshotId: id, SourceVolumeId: spec.Workspace, SizeBytes: info.Bytes, CreationTime: timestamppb.New(info.Created), ReadyToUse: true,
		}, nil
	}
	return nil, nil
}

package csi

import (
	"cmp"
	"context"

	pb "github.com/container-storage-interface/spec/lib/go/csi"
	"google.golang.org/grpc/codes"
	"google.golang.org/grpc/status"

	"wsfs/fs"
	"wsfs/internal/storage/volume"
	"wsfs/internal/workspace/vfs"
	"wsfs/snapshot"
)

type controller struct {
	pb.UnimplementedControllerServer
	store *volume.Store
	locks tryLocks // on workspaces
}

func (r *record) volume() *pb.Volume {
	return &pb.Volume{VolumeId: r.workspace, CapacityBytes: r.Bytes, VolumeContext: r.Parameters}
}

func (c *controller) CreateVolume(ctx context.Context, req *pb.CreateVolumeRequest) (*pb.CreateVolumeResponse, error) {
	capacity, badCapacity := capacityFor(req.CapacityRange)
	parameters, badParameter := parseParameters(req.Parameters)
	source, badSource := sourceOf(req.VolumeContentSource)
	if err := cmp.Or(required("the name", req.Name), checkCapabilities(req.VolumeCapabilities), badCapacity, badParameter, badSource); err != nil {
		return nil, err
	} else if _, ok := parameters["quota"]; ok {
		return nil, invalid("parameter quota is for static volumes: here the size of the claim is the quota")
	} else if len(req.MutableParameters) > 0 {
		return nil, invalid("there are no mutable parameters: use no VolumeAttributesClass")
	}
	want := record{Name: req.Name, Source: source.String(), Bytes: capacity, Parameters: parameters}
	r, err := c.provide(ctx, volumes, want, func(r *record, exists bool) error {
		if exists {
			return nil
		} else if r.Source == "" {
			return c.makeEmpty(ctx, r.workspace)
		}
		from, err := c.store.Resolve(ctx, source)
		if err != nil {
			return err
		} else if capacity > 0 && from.Root.Bytes > capacity {
			return status.Errorf(codes.OutOfRange, "%s holds %d bytes, and the volume is to take %d: ask for more", source, from.Root.Bytes, capacity)
		}
		return snapshot.ForkUnrelated(ctx, (*fs.Store)(c.store), r.Source, r.workspace)
	})
	if err != nil {
		return nil, err
	} else if !within(r.Bytes, req.CapacityRange) {
		return nil, status.Errorf(codes.AlreadyExists, "volume %s exists, with a capacity of %d bytes", r.workspace, r.Bytes)
	}
	v := r.volume()
	v.ContentSource = req.VolumeContentSource
	return &pb.CreateVolumeResponse{Volume: v}, nil
}

// sourceOf returns the zero Spec for an empty volume.
func sourceOf(source *pb.VolumeContentSource) (volume.Spec, error) {
	switch {
	case source == nil:
		return volume.Spec{}, nil
	case source.GetSnapshot().GetSnapshotId() != "":
		return parseSnapshotID(source.GetSnapshot().SnapshotId)
	case source.GetVolume().GetVolumeId() != "":
		return parseID(source.GetVolume().VolumeId)
	}
	return volume.Spec{}, invalid("the content source names neither a snapshot nor a volume")
}

func (c *controller) makeEmpty(ctx context.Context, workspace string) error {
	tree, err := vfs.Open(ctx, c.store, workspace, vfs.Options{Options: volume.Options{Create: true, Purpose: "create a volume"}})
	if err != nil {
		return err
	}
	// Release the lease even if the call was cancelled.
	return tree.Close(context.WithoutCancel(ctx))
}

func (c *controller) DeleteVolume(ctx context.Context, req *pb.DeleteVolumeRequest) (*pb.DeleteVolumeResponse, error) {
	if err := required("the volume ID", req.VolumeId); err != nil {
		return nil, err
	}
	return &pb.DeleteVolumeResponse{}, c.discard(ctx, volumes, req.VolumeId)
}

func (c *controller) ListVolumes(ctx context.Context, req *pb.ListVolumesRequest) (*pb.ListVolumesResponse, error) {
	found, next, err := c.page(ctx, volumes, req.StartingToken, req.MaxEntries, func(*record) bool { return true })
	reply := &pb.ListVolumesResponse{NextToken: next}
	for _, r := range found {
		reply.Entries = append(reply.Entries, &pb.ListVolumesResponse_Entry{Volume: r.volume()})
	}
	return reply, err
}

func (c *controller) ValidateVolumeCapabilities(ctx context.Context, req *pb.ValidateVolumeCapabilitiesRequest) (*pb.ValidateVolumeCapabilitiesResponse, error) {
	refusal := checkCapabilities(req.VolumeCapabilities)
	if err := required("the volume ID", req.VolumeId); err != nil || len(req.VolumeCapabilities) == 0 {
		return nil, cmp.Or(err, refusal)
	}
	if _, _, err := findVolume(ctx, c.store, req.VolumeId); err != nil {
		return nil, err
	}
	_, badContext := parseParameters(req.VolumeContext)
	_, badParameter := parseParameters(req.Parameters)
	if refusal = cmp.Or(refusal, badContext, badParameter); refusal != nil {
		return &pb.ValidateVolumeCapabilitiesResponse{Message: statusOf(refusal).Message()}, nil
	}
	return &pb.ValidateVolumeCapabilitiesResponse{Confirmed: &pb.ValidateVolumeCapabilitiesResponse_Confirmed{
		VolumeContext: req.VolumeContext, VolumeCapabilities: req.VolumeCapabilities, Parameters: req.Parameters,
	}}, nil
}

// ControllerExpandVolume refuses a volume that is mounted for writing, because a mount keeps the
// quota that it started with.
func (c *controller) ControllerExpandVolume(ctx context.Context, req *pb.ControllerExpandVolumeRequest) (*pb.ControllerExpandVolumeResponse, error) {
	capacity, err := capacityFor(req.CapacityRange)
	if err = cmp.Or(required("the volume ID", req.VolumeId), err); err != nil {
		return nil, err
	} else if capacity == 0 {
		return nil, invalid("the capacity is missing")
	}
	release, err := c.locks.take(req.VolumeId)
	if err != nil {
		return nil, err
	}
	defer release()
	h, r, err := findVolume(ctx, c.store, req.VolumeId)
	switch {
	case err != nil:
		return nil, err
	case r == nil:
		return nil, invalid("volume %s is static: its limit is its attribute quota", req.VolumeId)
	case r.Bytes >= capacity:
	case h.Lease != nil && h.Lease.Standing():
		return nil, status.Errorf(codes.FailedPrecondition, "volume %s is mounted by %s: it can grow once its pods have stopped", req.VolumeId, h.Lease.Holder)
	default:
		r.Bytes = capacity
		err = r.write(ctx, c.store)
	}
	return &pb.ControllerExpandVolumeResponse{CapacityBytes: r.Bytes}, err
}

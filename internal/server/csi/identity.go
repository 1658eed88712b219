package csi

import (
	"context"

	pb "github.com/container-storage-interface/spec/lib/go/csi"
)

type identity struct {
	pb.UnimplementedIdentityServer
	version string
}

func (i *identity) GetPluginInfo(context.Context, *pb.GetPluginInfoRequest) (*pb.GetPluginInfoResponse, error) {
	return &pb.GetPluginInfoResponse{Name: driverName, VendorVersion: i.version}, nil
}

// Probe does not check the store. A failed probe restarts the driver, which would not fix the store
// and would end the mounts.
func (*identity) Probe(context.Context, *pb.ProbeRequest) (*pb.ProbeResponse, error) {
	return &pb.ProbeResponse{}, nil
}

func (*identity) GetPluginCapabilities(context.Context, *pb.GetPluginCapabilitiesRequest) (*pb.GetPluginCapabilitiesResponse, error) {
	return &pb.GetPluginCapabilitiesResponse{Capabilities: []*pb.PluginCapability{
		{Type: &pb.PluginCapability_Service_{Service: &pb.PluginCapability_Service{Type: pb.PluginCapability_Service_CONTROLLER_SERVICE}}},
		{Type: &pb.PluginCapability_VolumeExpansion_{VolumeExpansion: &pb.PluginCapability_VolumeExpansion{Type: pb.PluginCapability_VolumeExpansion_OFFLINE}}},
	}}, nil
}

func (*controller) ControllerGetCapabilities(context.Context, *pb.ControllerGetCapabilitiesRequest) (*pb.ControllerGetCapabilitiesResponse, error) {
	reply := &pb.ControllerGetCapabilitiesResponse{}
	for _, can := range []pb.ControllerServiceCapability_RPC_Type{
		pb.ControllerServiceCapability_RPC_CREATE_DELETE_VOLUME, pb.ControllerServiceCapability_RPC_LIST_VOLUMES,
		pb.ControllerServiceCapability_RPC_CREATE_DELETE_SNAPSHOT, pb.ControllerServiceCapability_RPC_LIST_SNAPSHOTS,
		pb.ControllerServiceCapability_RPC_CLONE_VOLUME, pb.ControllerServiceCapability_RPC_EXPAND_VOLUME,
		pb.ControllerServiceCapability_RPC_SINGLE_NODE_MULTI_WRITER,
	} {
		reply.Capabilities = append(reply.Capabilities, &pb.ControllerServiceCapability{
			Type: &pb.ControllerServiceCapability_Rpc{Rpc: &pb.ControllerServiceCapability_RPC{Type: can}},
		})
	}
	return reply, nil
}

func (*node) NodeGetCapabilities(context.Context, *pb.NodeGetCapabilitiesRequest) (*pb.NodeGetCapabilitiesResponse, error) {
	reply := &pb.NodeGetCapabilitiesResponse{}
	for _, can := range []pb.NodeServiceCapability_RPC_Type{
		pb.NodeServiceCapability_RPC_STAGE_UNSTAGE_VOLUME, pb.NodeServiceCapability_RPC_GET_VOLUME_STATS,
		pb.NodeServiceCapability_RPC_SINGLE_NODE_MULTI_WRITER,
	} {
		reply.Capabilities = append(reply.Capabilities, &pb.NodeServiceCapability{
			Type: &pb.NodeServiceCapability_Rpc{Rpc: &pb.NodeServiceCapability_RPC{Type: can}},
		})
	}
	return reply, nil
}

func (n *node) NodeGetInfo(context.Context, *pb.NodeGetInfoRequest) (*pb.NodeGetInfoResponse, error) {
	return &pb.NodeGetInfoResponse{NodeId: n.id}, nil
}

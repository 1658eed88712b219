package csi

import (
	"crypto/sha256"
	"errors"
	"fmt"
	"maps"
	"slices"
	"strconv"
	"strings"

	pb "github.com/container-storage-interface/spec/lib/go/csi"
	"golang.org/x/sys/unix"
	"google.golang.org/grpc/codes"
	"google.golang.org/grpc/status"

	"wsfs/internal/cli"
	"wsfs/internal/storage/volume"
)

// workspaceFor returns the workspace for a name that the orchestrator chose, which may be any text.
// That is the name itself if it is valid, and otherwise one derived from it.
func workspaceFor(name string) string {
	if volume.CheckName("workspace", name) == nil {
		return name
	}
	readable := strings.Map(func(r rune) rune {
		if volume.CheckName("workspace", "a"+string(r)) != nil {
			return '-'
		}
		return r
	}, name)
	return fmt.Sprintf("csi-%.60s-%.12x", readable, sha256.Sum256([]byte(name)))
}

// parseID parses the ID of a volume or snapshot. An ID that cannot be valid is reported as not
// found.
func parseID(id string) (volume.Spec, error) {
	spec, err := volume.ParseSpec(id)
	if err != nil {
		return spec, status.Errorf(codes.NotFound, "%v", err)
	}
	return spec, nil
}

// access is how a volume is to be used.
type access struct {
	// Attributes are those of mount_setattr(2).
	Attributes uint64 `json:"attributes"`
	// Alone means that no second pod may use the volume.
	Alone bool `json:"alone,omitempty"`
}

func (a access) readOnly() bool { return a.Attributes&unix.MOUNT_ATTR_RDONLY != 0 }

// mountOptions maps an option to its attribute, or to zero if every wsfs mount has it already.
var mountOptions = map[string]uint64{
	"ro": unix.MOUNT_ATTR_RDONLY, "noexec": unix.MOUNT_ATTR_NOEXEC, "rw": 0, "nosuid": 0, "nodev": 0, "noatime": 0,
}

func parseCapability(c *pb.VolumeCapability) (a access, err error) {
	mount := c.GetMount()
	switch {
	case c == nil:
		return a, invalid("the volume capability is missing")
	case mount == nil:
		return a, invalid("a workspace is not a block device: use volumeMode Filesystem")
	case mount.FsType != "" && mount.FsType != "wsfs":
		return a, invalid("fsType %.40q: leave it out, or give wsfs", mount.FsType)
	}
	for i, option := range mount.MountFlags {
		attribute, known := mountOptions[option]
		if !known { // do not quote it, since it may contain a secret
			return a, invalid("mount option number %d is unknown: give any of %s", i+1, strings.Join(slices.Sorted(maps.Keys(mountOptions)), ", "))
		}
		a.Attributes |= attribute
	}
	switch mode := c.GetAccessMode().GetMode(); mode {
	case pb.VolumeCapability_AccessMode_SINGLE_NODE_WRITER, pb.VolumeCapability_AccessMode_SINGLE_NODE_MULTI_WRITER:
	case pb.VolumeCapability_AccessMode_SINGLE_NODE_SINGLE_WRITER:
		a.Alone = true
	case pb.VolumeCapability_AccessMode_SINGLE_NODE_READER_ONLY, pb.VolumeCapability_AccessMode_MULTI_NODE_READER_ONLY:
		a.Attributes |= unix.MOUNT_ATTR_RDONLY
	default:
		return a, invalid("access mode %s: a workspace is written from one node at a time: use ReadWriteOnce, ReadWriteOncePod or ReadOnlyMany", mode)
	}
	return a, nil
}

func checkCapabilities(all []*pb.VolumeCapability) error {
	if len(all) == 0 {
		return invalid("the volume capabilities are missing")
	}
	for _, c := range all {
		if _, err := parseCapability(c); err != nil {
			return err
		}
	}
	return nil
}

// addedByKubernetes reports whether Kubernetes, rather than the user, added a parameter.
func addedByKubernetes(key string) bool {
	return strings.HasPrefix(key, "csi.storage.k8s.io/") || strings.HasPrefix(key, "storage.kubernetes.io/")
}

// parseParameters returns this driver's part of a StorageClass's parameters or a volume's
// attributes. Each is passed to `wsfs mount` as the flag of the same name.
func parseParameters(given map[string]string) (map[string]string, error) {
	ours := map[string]string{}
	for key, value := range given {
		var err error
		switch {
		case addedByKubernetes(key):
			continue
		case key == "owner":
			err = new(cli.OwnerFlag).Set(value)
		case key == "quota":
			err = new(cli.Size).Set(value)
		case key == "follow":
			_, err = strconv.ParseBool(value)
		case key != "fsync":
			err = errors.New("it is unknown: the parameters are owner, fsync, quota and follow")
		case value != "store" && value != "local":
			err = errors.New("give store or local")
		}
		if err != nil {
			return nil, invalid("parameter %.60q: %v", key, err)
		}
		ours[key] = value
	}
	return ours, nil
}

// capacityFor returns the quota for a capacity range. Zero means no quota.
func capacityFor(r *pb.CapacityRange) (int64, error) {
	least, most := r.GetRequiredBytes(), r.GetLimitBytes()
	if least < 0 || most < 0 || most > 0 && least > most {
		return 0, invalid("no capacity is at least %d and at most %d bytes", least, most)
	} else if least == 0 {
		return most, nil
	}
	return least, nil
}

// within reports whether a quota lies in a range. A quota of zero is unlimited.
func within(capacity int64, r *pb.CapacityRange) bool {
	least, most := r.GetRequiredBytes(), r.GetLimitBytes()
	if capacity == 0 {
		return most == 0
	}
	return capacity >= least && (most == 0 || capacity <= most)
}

package sandbox

import (
	"cmp"
	"strings"
	"time"

	"wsfs/client"
	"wsfs/internal/image"
	"wsfs/internal/vmm"
	"wsfs/internal/volume"
)

// The defaults and bounds of a sandbox.
const (
	defaultMemoryMiB, minMemoryMiB, maxMemoryMiB = 512, 192, 64 << 10
	defaultDiskBytes, minDiskBytes, maxDiskBytes = 10 << 30, 64 << 20, 1 << 40

	maxCPUs = 64

	// maxSettings bounds the environment and the labels together, since the
	// record is written at every renewal.
	maxSettings = 64 << 10
)

// newRecord checks a spec, and returns its record with the defaults filled in.
func newRecord(spec client.Spec) (record, error) {
	r := record{
		Name: spec.Name, ID: newID(), Created: time.Now().UTC(),
		Image: cmp.Or(spec.Image, image.BusyboxHost), Workspace: spec.Workspace, ReadOnly: spec.ReadOnly,
		DiskBytes: cmp.Or(spec.DiskBytes, defaultDiskBytes), Env: spec.Env, Labels: spec.Labels,
		Shape: vmm.Shape{
			MemoryMiB: cmp.Or(spec.MemoryMiB, defaultMemoryMiB),
			CPUs:      cmp.Or(spec.CPUs, 1),
			Streams:   workspaceStream + 1,
		},
	}
	r.enter(client.Starting)
	if err := volume.CheckName("sandbox", r.Name); err != nil {
		return r, err
	}
	if r.Workspace != "" {
		if _, err := volume.ParseSpec(r.Workspace); err != nil {
			return r, err
		}
	}
	size := 0
	for _, settings := range []map[string]string{r.Env, r.Labels} {
		for name, value := range settings {
			size += len(name) + len(value)
		}
	}
	_, unnamedLabel := r.Labels[""]
	switch {
	case r.Image != image.BusyboxHost:
		return r, failure(client.CodeInvalid, "image %.200q: %v", r.Image, image.ErrUnknownImage)
	case r.ReadOnly && !strings.Contains(r.Workspace, "@"):
		return r, failure(client.CodeInvalid, "only a snapshot can be read-only: give the workspace as WORKSPACE@SNAPSHOT")
	case r.Shape.MemoryMiB < minMemoryMiB || r.Shape.MemoryMiB > maxMemoryMiB:
		return r, failure(client.CodeInvalid, "memory must be between %d and %d MiB", minMemoryMiB, maxMemoryMiB)
	case r.Shape.CPUs < 1 || r.Shape.CPUs > maxCPUs:
		return r, failure(client.CodeInvalid, "a sandbox has between 1 and %d CPUs", maxCPUs)
	case r.DiskBytes < minDiskBytes || r.DiskBytes > maxDiskBytes:
		return r, failure(client.CodeInvalid, "the disk must be between 64M and 1T")
	case size > maxSettings:
		return r, failure(client.CodeInvalid, "environment and labels may have %d bytes together", maxSettings)
	case unnamedLabel:
		return r, failure(client.CodeInvalid, "a label needs a name")
	}
	return r, checkEnv(r.Env)
}

// checkEnv quotes no value, since that may be a secret.
func checkEnv(env map[string]string) error {
	for name, value := range env {
		if name == "" || strings.ContainsAny(name, "=\x00") || strings.Contains(value, "\x00") {
			return failure(client.CodeInvalid, "an environment variable needs a name without '=', and holds no NUL")
		}
	}
	return nil
}

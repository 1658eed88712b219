package api

import (
	"context"

	"wsfs/client"
	"wsfs/snapshot"
)

type usageInput struct {
	Name string `query:"name" doc:"List only the workspace, or other owner, of this name"`
}

// usage shows only an operator how much lies outside the namespace, and nobody what that is called.
func (s *server) usage(ctx context.Context, in *usageInput) (client.StoreUsage, error) {
	u, err := snapshot.Usage(ctx, s.workspaces(), snapshot.UsageOptions{Name: in.Name, NamespaceOnly: !callOf(ctx).operator})
	return toUsage(u), err
}

func toUsage(u snapshot.StoreUsage) client.StoreUsage {
	return client.StoreUsage{
		TotalBytes: u.TotalBytes, CollectableBytes: u.CollectableBytes, Versioning: u.Versioning, LifecycleRule: u.LifecycleRule, Notes: u.Notes,
		Categories: convert(u.Categories, func(c snapshot.UsageCategory) client.UsageCategory { return client.UsageCategory(c) }),
		Owners:     convert(u.Owners, toOwnerUsage),
	}
}

func toOwnerUsage(o snapshot.OwnerUsage) client.OwnerUsage {
	return client.OwnerUsage{
		Kind: o.Kind, Name: o.Name, Bytes: o.Bytes, ExclusiveBytes: o.ExclusiveBytes, SharedBytes: o.SharedBytes,
		Parts: convert(o.Parts, func(p snapshot.PartUsage) client.PartUsage { return client.PartUsage(p) }),
	}
}

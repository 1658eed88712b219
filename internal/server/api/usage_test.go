package api

import (
	"fmt"
	"slices"
	"strings"
	"testing"

	"wsfs/client"
)

func TestUsageNamesOwnersAndStaysInItsNamespace(t *testing.T) {
	inCluster(t, func(c *cluster) {
		a := c.startTenants("a", "")
		red, blue, admin := a.withKey("red"), a.withKey("blue"), a.withKey("admin")
		must(blue.Create(ctx, client.Spec{Name: "secret-box", Workspace: "secret-work"}))
		must(red.Create(ctx, client.Spec{Name: "box"}))
		must(red.Create(ctx, client.Spec{Name: "named", Workspace: "work"}))
		must(red.CreateCheckpoint(ctx, "box", client.CheckpointSpec{Name: "point"}))

		own, whole := must(red.Usage(ctx, "")), must(admin.Usage(ctx, ""))
		var owners []string
		for _, o := range own.Owners {
			if o.Kind != "template" {
				owners = append(owners, fmt.Sprint(o.Kind, " ", o.Name, " ", len(o.Parts) > 0 && o.Bytes > 0))
			}
		}
		slices.Sort(owners)
		c.Equal(owners, []string{"checkpoint point true", "sandbox box true", "sandbox named true", "workspace work true"})
		outside := func(u client.StoreUsage) int64 {
			return u.Categories[slices.IndexFunc(u.Categories, func(c client.UsageCategory) bool { return c.Name == "other_namespaces" })].Bytes
		}
		c.Equal([]bool{outside(own) == 0, outside(whole) > 0}, []bool{true, true})
		if text := fmt.Sprint(own, whole); strings.Contains(text, "secret") || strings.Contains(text, "blue") {
			c.Fatal(text)
		}
		c.Equal(len(must(red.Usage(ctx, "box")).Owners), 1)
		c.wantError(errorOf(red.Usage(ctx, "secret-work")), 404, client.CodeNotFound)

		c.wantError(errorOf(red.GC(ctx, client.GCOptions{PurgeVersions: true})), 403, client.CodeForbidden, "operator")
		must(admin.GC(ctx, client.GCOptions{PurgeVersions: true}))
	})
}

package sandbox_test

import (
	"fmt"
	"os"
	"strconv"
	"strings"
	"testing"
	"time"

	v1 "github.com/google/go-containerregistry/pkg/v1"

	"wsfs/internal/base/errcode"
	"wsfs/internal/testenv/fleet"
	"wsfs/sandbox/model"
)

func TestThePolicyRefusesWhatItDoesNotList(t *testing.T) {
	fleet.Run(t, func(f *fleet.Fleet) {
		a := withPolicy(f, f.NewDaemon("a"), `buckets: [{url: "s3://bucket/data", read_only: true}],
			caps: {memory: 256M, cpus: 2, disk: 1G, lifetime: 1h}`).Serve()
		for setting, spec := range map[string]model.Spec{
			"caps.memory":     {MemoryMiB: 512},
			"caps.cpus":       {CPUs: 4},
			"caps.disk":       {DiskBytes: 2 << 30},
			"caps.lifetime":   {Lifetime: model.Lifetime{TTL: 2 * time.Hour}},
			"images":          {Image: f.Bucket.Address() + "/image"},
			"buckets":         {Workspace: "s3://bucket/data"},
			"egress":          {Egress: []string{f.Bucket.Address()}},
			"secrets":         {Secrets: []string{"token"}},
			"read_only_paths": {ReadOnlyPaths: []string{"x"}, WorkspaceMode: model.Bridge},
		} {
			wantError(f, errorOf(tryCreate(a, spec)), errcode.Forbidden, setting)
		}
		wantError(f, errorOf(a.Images().Load(ctx, strings.NewReader(""), "")), errcode.Forbidden, "load_images")

		box := create(a, model.Spec{Workspace: "s3://bucket/data/sub", ReadOnly: true})
		f.Equal([]any{box.MemoryMiB, box.DiskBytes, box.TTL}, []any{256, int64(1 << 30), time.Hour})
		wantError(f, errorOf(a.Ports("box").Expose(ctx, 80, model.PortSpec{Public: true})), errcode.Forbidden, "public_ports")

		// Another host's policy has its say each time that the sandbox comes up there.
		b := withPolicy(f, f.NewDaemon("b"), "").Serve()
		must(a.Pause(ctx, "box"))
		wantError(f, b.CheckResume(ctx, "box"), errcode.Forbidden, "buckets")
		wantError(f, errorOf(b.Resume(ctx, "box")), errcode.Forbidden, "buckets")
		wantError(f, errorOf(b.Fork(ctx, "box", model.Spec{Name: "copy"})), errcode.Forbidden, "buckets")
		must(b.Stop(ctx, "box"))
		wantError(f, errorOf(b.Start(ctx, "box")), errcode.Forbidden, "buckets")
	})
}

func TestRacingCreatesNeverExceedTheCap(t *testing.T) {
	fleet.Run(t, func(f *fleet.Fleet) {
		var daemons []*fleet.Daemon
		for _, host := range []string{"a", "b"} {
			daemons = append(daemons, withPolicy(f, f.NewDaemon(host), "caps: {sandboxes: 2}").Serve())
		}
		create(daemons[0], model.Spec{})
		var waits []func() error
		for i := range 6 {
			waits = append(waits, async(func() error { return errorOf(tryCreate(daemons[i%2], model.Spec{Name: "new" + strconv.Itoa(i)})) }))
		}
		created := 1
		for _, wait := range waits {
			if err := wait(); err != nil {
				wantError(f, err, errcode.Forbidden, "caps.sandboxes")
			} else {
				created++
			}
		}
		f.Equal(created <= 2, true)
		f.Equal(len(must(daemons[1].List(ctx))), created)
	})
}

func TestASecretIsReadForEachJobAndNeverShown(t *testing.T) {
	fleet.Run(t, func(f *fleet.Fleet) {
		a, file := f.NewDaemon("a"), f.File("first-value")
		a.Options.Policy = f.Policy(fmt.Sprintf("secrets: {token: {file: %q, as: TOKEN}}", file)).Namespace("default")
		create(a.Serve(), model.Spec{Secrets: []string{"token"}})
		r := must(execute(a.Jobs("box"), model.Command{Script: "echo $TOKEN; : first-value"}))
		f.Equal([]string{r.stdout, r.Command}, []string{"first-value\n", "/bin/sh -c echo $TOKEN; : ***"})
		wantError(f, errorOf(execute(a.Jobs("box"), model.Command{Argv: []string{"first-value"}})), errcode.NoCommand, `"***"`)

		f.Check(os.WriteFile(file, []byte("second-value"), 0o600))
		f.Equal(sh(a, "echo $TOKEN"), "second-value\n")
		f.Check(os.Remove(file))
		wantError(f, errorOf(execute(a.Jobs("box"), model.Command{Script: ":"})), errcode.Unavailable, "tell the operator")
	})
}

func TestASandboxOutlivesItsLoadedImage(t *testing.T) {
	fleet.Run(t, func(f *fleet.Fleet) {
		a, b := f.Start("a"), f.Start("b")
		name := f.Bucket.Address() + "/app:1" // were it pulled, no other server would be asked
		config := v1.Config{Env: []string{"FROM=image"}, User: "nobody", WorkingDir: "/app"}
		loaded := must(a.Images().Load(ctx, f.ImageArchive(name, config), ""))
		f.Equal([]any{len(loaded), loaded[0].Name, loaded[0].Loaded}, []any{1, name, true})
		f.Equal(must(b.Images().List(ctx)), loaded)
		create(b, model.Spec{Image: name})
		f.Equal(sh(b, "echo $FROM; id; pwd"), "image\n65534:65534\n/app\n")

		// A name that is loaded again stands for the new image, and the old disk goes.
		disks := func() int { return countInternal(a, "image") }
		again := must(a.Images().Load(ctx, f.ImageArchive("other:1", v1.Config{}), name))
		f.Equal([]any{again[0].Digest == loaded[0].Digest, disks()}, []any{false, 1})
		f.Check(a.Images().Remove(ctx, name))
		f.Equal(disks(), 0)
		must(b.Pause(ctx, "box"))
		must(a.Resume(ctx, "box"))
		f.Equal(sh(a, "echo $FROM"), "image\n")

		wantError(f, a.Images().Remove(ctx, name), errcode.NotFound)
		wantError(f, a.Images().Remove(ctx, fleet.Image), errcode.Invalid)
		wantError(f, errorOf(a.Images().Load(ctx, f.Tar(files{"file": ""}), "")), errcode.Invalid)
	})
}

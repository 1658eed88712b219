package e2b_test

import (
	"fmt"
	"math/rand/v2"
	"net/http"
	"slices"
	"strings"
	"testing"
	"time"

	"wsfs/internal/storage/volume"
	"wsfs/internal/testenv/fleet"
	"wsfs/internal/workspace/control"
	"wsfs/internal/workspace/vfs"
	"wsfs/sandbox/model"
)

// testBuild is a build as an SDK knows it.
type testBuild struct {
	Template string `json:"templateID"`
	ID       string `json:"buildID"`
}

func (n *node) register(name string) (b testBuild) {
	n.cluster.Helper()
	n.call("POST /v3/templates", `{"name": "`+name+`", "memoryMB": 256}`).want(http.StatusAccepted).into(&b)
	return b
}

func (b testBuild) start(n *node, fields string) answer {
	return n.call("POST /v2/templates/"+b.Template+"/builds/"+b.ID, "{"+fields+"}")
}

// outcome polls as the SDKs do. It returns the status, with the step and the message of a failure, and the log.
func (b testBuild) outcome(n *node) (result, log string) {
	for offset := 0; ; n.cluster.Pass(time.Second) {
		var reply struct {
			Status     string
			Reason     struct{ Step, Message string }
			LogEntries []struct{ Message string }
		}
		n.call(fmt.Sprintf("GET /templates/%s/builds/%s/status?logsOffset=%d", b.Template, b.ID, offset), "").want(http.StatusOK).into(&reply)
		var lines strings.Builder
		for _, entry := range reply.LogEntries {
			lines.WriteString(entry.Message + "\n")
		}
		if offset, log = offset+len(reply.LogEntries), log+lines.String(); reply.Status != "building" {
			return strings.Join(strings.Fields(reply.Status+" "+reply.Reason.Step+" "+reply.Reason.Message), " "), log
		}
	}
}

// build returns the log of a build that succeeds.
func (n *node) build(name, fields string) string {
	n.cluster.Helper()
	b := n.register(name)
	b.start(n, fields).want(http.StatusAccepted)
	result, log := b.outcome(n)
	n.cluster.Equal(result, "ready")
	return log
}

// offer returns the request that uploads an archive.
func (b testBuild) offer(n *node, hash string, present bool) string {
	n.cluster.Helper()
	var reply struct{ URL string }
	n.call("GET /templates/"+b.Template+"/files/"+hash, "").want(http.StatusCreated, fmt.Sprint(`"present":`, present)).into(&reply)
	return "PUT " + strings.TrimPrefix(reply.URL, n.url)
}

// runSteps returns the steps of a request, which run scripts. One that starts with "!" is forced.
func runSteps(scripts ...string) string {
	var steps []string
	for _, script := range scripts {
		script, forced := strings.CutPrefix(script, "!")
		steps = append(steps, fmt.Sprintf(`{"type": "RUN", "args": [%q], "force": %v}`, script, forced))
	}
	return `"steps": [` + strings.Join(steps, ",") + "]"
}

func (n *node) objects(folder string) int {
	return len(must(n.Store.Objects().List(ctx, n.Store.Key(folder))))
}

func (n *node) usersCheckpoints() int {
	return len(slices.DeleteFunc(must(n.Checkpoints().List(ctx)), func(c model.Checkpoint) bool { return c.Kind != model.KindUser }))
}

func TestABuildTakesEachCallAtAnyDaemon(t *testing.T) {
	inCluster(t, func(c *cluster) {
		a, other := c.start("a"), c.start("b")
		a.Host.ImageFiles = map[string]string{"/home/user/.profile": "image\n"}
		b := other.register("app")
		for hash, files := range map[string]fleet.Files{"1": {"src/a": "one\n", "src/sub/b": "two\n"}, "2": {"src/[id]": "three\n"}} {
			other.send(b.offer(a, hash, false), c.Tar(files).String()).want(http.StatusOK)
		}
		b.start(a, `"fromImage": "e2bdev/base", "startCmd": "sleep 2; write /up x; loop; sleep 1; append /beats x", "readyCmd": "cat /up", "steps": [
			{"type": "COPY", "args": ["src/*", "lib", "", ""], "filesHash": "1", "forceUpload": null},
			{"type": "ENV", "args": ["A", "'$$ \"\\$1", "TOP", "/srv$UNSET"]},
			{"type": "ENV", "args": ["B", "${TOP}:$HOME:${NONE:-none}"]},
			{"type": "WORKDIR", "args": ["$TOP/app"]},
			{"type": "COPY", "args": ["src/[id]", "$kept", "root", "0600"], "filesHash": "2"},
			{"type": "RUN", "args": ["id; pwd"]},
			{"type": "RUN", "args": ["id", "root"]}]`).want(http.StatusAccepted)
		b.start(other, "").want(http.StatusConflict, "building")
		other.call("GET /templates/aliases/app", "").want(http.StatusNotFound)
		other.call("POST /sandboxes", `{"templateID": "app"}`).want(http.StatusNotFound, "no finished build")
		result, log := b.outcome(other)
		c.Equal(result, "ready")
		c.Contains(log, "FROM e2bdev/base\n[1] COPY src/*\n", "[6] RUN id; pwd\n1000:1000\n/srv/app\n[7] RUN id\n0:0\n[finalize]", "ready")
		c.Equal(len(must(a.List(ctx))), 0)

		box := other.create(`"templateID": "app", "envVars": {"C": "given"}, "metadata": {"a": "b"}`)
		c.Equal(box.sh("echo $A $B $C; pwd; id; ls .; cat /home/user/.profile /home/user/lib/a /home/user/lib/sub/b"),
			"'$$ \"\\$1 /srv:/home/user:none given\n/srv/app\n1000:1000\n$kept\nimage\none\ntwo\n")
		c.Contains(box.sh("sleep 3; cat /beats"), "x\nx\n")
		box.control("GET /sandboxes/ID", "").want(http.StatusOK, `"templateID":"app"`, `"memoryMB":256`)
		other.call("POST /sandboxes", `{"templateID": "app", "memoryMB": 512}`).want(http.StatusBadRequest, "memoryMB")
		c.Equal([]string{a.Audited("e2b-build-step")[0].Target, a.Audited("e2b-build-end")[0].Actor}, []string{"app " + b.ID + " 1", ourKey})

		a.newVolume("data")
		a.call("POST /sandboxes", `{"templateID": "app", "volumeMounts": [{"name": "data", "path": "/mnt"}]}`).want(http.StatusBadRequest, "/home/user")
		c.Equal(a.create(`"templateID": "app", "volumeMounts": [{"name": "data", "path": "/home/user"}]`).sh("ls /home/user; cat /up"), "x\n")

		// A template on top of it has its files, its settings and its start command.
		a.build("child", `"fromTemplate": "app", "steps": [{"type": "RUN", "args": ["rm /up; write made $B"]}, {"type": "USER", "args": ["nobody"]}]`)
		c.Equal(a.create(`"templateID": "child"`).sh("cat made /up /home/user/lib/a; id"), "/srv:/home/user:none\nx\none\n65534:65534\n")
	})
}

func TestARebuildReusesStepsAndReplacesOnlyOnSuccess(t *testing.T) {
	inCluster(t, func(c *cluster) {
		a := c.start("a")
		cached := func(fields string) int { return strings.Count(a.build("app", fields), "CACHED") }
		c.Equal(cached(runSteps("write a 1", "write b 1")), 0)
		c.Equal(cached(runSteps("write a 1", "write b 1")), 2)
		c.Equal(cached(runSteps("write a 1", "!write b 1")), 1)
		c.Equal(cached(runSteps("!write a 1", "write b 1")), 0)
		c.Equal(cached(runSteps("write a 1", "write b 2")+`, "force": true`), 0)

		for fields, want := range map[string]string{
			runSteps("write a 1", "flood 600000; echo oops; exit 3"):               `error 2 step 2: the command ended with exit status 3, after printing`,
			`"steps": [{"type": "RUN", "args": ["id", "stranger"]}]`:               "error 1 step 1: ",
			`"steps": [{"type": "COPY", "args": ["a", "b"], "filesHash": "none"}]`: "error 1 step 1: its files were not uploaded",
			`"fromImage": "denied"`:                       "error base ",
			`"startCmd": "exit 1", "readyCmd": "sleep 1"`: "error finalize ",
		} {
			b := a.register("app")
			b.start(a, fields).want(http.StatusAccepted)
			result, log := b.outcome(a)
			c.Contains(result, want)
			if strings.Contains(fields, "flood") {
				c.Contains(result, "oops")
				c.Contains(log, "left out", "exit status 3")
				c.Equal(len(log) < 530_000, true)
			}
		}
		c.Equal(a.create(`"templateID": "app", "memoryMB": 320`).sh("cat b"), "2\n")
		c.Pass(3 * time.Minute)
		c.Equal(a.usersCheckpoints(), 1)

		c.Contains(a.build("ends", `"startCmd": "echo done", "readyCmd": "sleep 1"`), "done\n")
		a.build("waits", `"fromTemplate": "base", "readyCmd": "write /checked x"`)
		c.Equal(a.create(`"templateID": "waits"`).sh("cat /checked"), "x\n")
	})
}

func TestTagsListingAndDeleting(t *testing.T) {
	inCluster(t, func(c *cluster) {
		a := c.start("a")
		a.build("app:v1", runSteps("write v 1"))
		a.call("GET /templates/aliases/app", "").want(http.StatusOK, `"templateID":"app"`)
		a.call("POST /sandboxes", `{"templateID": "app"}`).want(http.StatusNotFound, "default")
		a.build("app", runSteps("write v 2"))
		version := func(name string) string { return a.create(`"templateID": "` + name + `"`).sh("cat v") }

		var first testBuild
		a.call("POST /templates/tags", `{"target": "app:v1", "tags": ["stable"]}`).want(http.StatusCreated).into(&first)
		a.call("DELETE /templates/tags", `{"name": "app", "tags": ["v1"]}`).want(http.StatusNoContent)
		c.Equal(version("app")+version("app:stable")+version("app:"+first.ID), "2\n1\n1\n")
		a.call("GET /templates/app/tags", "").want(http.StatusOK, `"tag":"default"`, first.ID, `"tag":"stable"`)
		a.call("POST /templates/tags", `{"target": "app:v1", "tags": ["x"]}`).want(http.StatusNotFound, "v1")
		a.call("POST /templates/tags", `{"target": "app", "tags": ["app:"]}`).want(http.StatusBadRequest, "tags")
		a.call("GET /templates/app/builds", "").want(http.StatusOK, `["default"]`, `["stable"]`)
		c.Equal(strings.Count(a.call("GET /templates/app/builds?tags=x,stable&statuses=ready", "").body, "buildID"), 1)
		a.call("GET /v2/templates/app", "").want(http.StatusOK, `"buildCount":2,"buildStatus":"ready"`, `"memoryMB":256`)
		for name, status := range map[string]int{"base": 200, "busybox:host": 200, "app:stable": 200, "app:v1": 404, "tags": 404} {
			a.call("GET /templates/aliases/"+name, "").want(status)
		}

		source := a.create("")
		source.sh("write v 3")
		for _, name := range []string{"snap", "app"} {
			must(a.Checkpoints().Create(ctx, source.ID, model.CheckpointSpec{Name: name}))
		}
		c.Equal(version("app")+version("snap:default"), "3\n3\n")
		a.build("of-snap", `"fromTemplate": "snap", `+runSteps("append v 4"))
		c.Equal(version("of-snap"), "3\n4\n")
		var listed []struct{ TemplateID string }
		a.call("GET /v2/templates", "").want(http.StatusOK, `"diskSizeMB":10240`).into(&listed)
		c.Equal(fmt.Sprint(listed), "[{app} {of-snap} {snap}]")
		a.send("DELETE /templates/app", "", "X-API-Key", rivalKey).want(http.StatusNotFound)
		a.call("DELETE /templates/app:stable", "").want(http.StatusBadRequest, "without a tag")
		for _, b := range listed {
			a.call("DELETE /templates/"+b.TemplateID, "").want(http.StatusNoContent)
			a.call("DELETE /templates/"+b.TemplateID, "").want(http.StatusNotFound)
		}
		c.Equal([]int{a.usersCheckpoints(), a.objects("e2b/")}, []int{0, 0})
	})
}

func TestABuildThatIsCutShort(t *testing.T) {
	inCluster(t, func(c *cluster) {
		a, stops, dies := c.start("a"), c.start("b"), c.start("c")
		var builds []testBuild
		for i, n := range []*node{a, stops, dies} {
			builds = append(builds, n.register(fmt.Sprint("app", i)))
			builds[i].start(n, runSteps(fmt.Sprint("sleep 100", i))).want(http.StatusAccepted)
		}
		c.Pass(3 * time.Minute)
		c.Equal(a.call("GET /v2/sandboxes", "").body, "[]\n")
		a.call("GET /v2/templates/app2", "").want(http.StatusOK, "building")
		stops.call("DELETE /templates/app0", "").want(http.StatusNoContent)
		c.Check(stops.ShutDown(ctx))
		dies.Fail("", "")
		for _, b := range builds[1:] {
			result, _ := b.outcome(a)
			c.Contains(result, "error", "has stopped")
		}
		dies.Heal()
		c.Pass(time.Minute)
		c.Equal([]int{len(a.Audited("e2b-build-end")), a.usersCheckpoints(), a.objects("e2b/logs/")}, []int{1, 0, 2})
	})
}

func TestUploadsAreCheckedAndFreed(t *testing.T) {
	inCluster(t, func(c *cluster) {
		a := c.start("a")
		b := a.register("app")
		request := b.offer(a, "1", false)
		large := make([]byte, 9<<20) // which takes two parts
		must(rand.NewChaCha8([32]byte{}).Read(large))
		archive := c.Tar(fleet.Files{"large": string(large), "z": "last\n"}).String()
		a.send(strings.Replace(request, "files/1", "files/2", 1), "").want(http.StatusUnauthorized)
		a.send(strings.Replace(request, "expires=", "expires=1", 1), "").want(http.StatusUnauthorized)
		a.send(request, archive[:len(archive)-5000]).want(http.StatusUnprocessableEntity)
		a.send(request, c.Tar(fleet.Files{"../out": "x"}).String()).want(http.StatusUnprocessableEntity)
		a.sendCutShort(request, archive[:5000]).want(http.StatusBadRequest, "cut short")
		c.Equal(a.objects("stash/"), 0)

		a.send(request, archive).want(http.StatusOK)
		b.offer(a, "1", true)
		a.build("app", `"steps": [{"type": "COPY", "args": ["z", "."], "filesHash": "1"}, {"type": "RUN", "args": ["cat z"]}]`)
		c.Pass(61 * time.Minute)
		a.send(request, "").want(http.StatusUnauthorized, "expired")
		b.offer(a, "1", false)
		c.Equal(a.objects("stash/"), 3)
	})
}

func TestABuildRefusesWhatItCannotHonour(t *testing.T) {
	inCluster(t, func(c *cluster) {
		a := c.start("a")
		for body, want := range map[string]string{
			`{"name": "team/app"}`: "name", `{"name": "app:"}`: "tags", `{"name": "app", "minFreeDiskMb": 1}`: "minFreeDiskMb",
		} {
			a.call("POST /v3/templates", body).want(http.StatusBadRequest, want)
		}
		b := a.register("app")
		for fields, want := range map[string]string{
			`"fromImageRegistry": {"type": "registry", "password": "hunter2"}`: "fromImageRegistry",
			`"fromImage": "a", "fromTemplate": "b"`:                            "only one",
			`"steps": [{"type": "ADD"}]`:                                       "ADD",
			`"steps": [{"type": "ENV", "args": ["a", "b", "c"]}]`:              "step 1: ENV",
			`"steps": [{"type": "COPY", "args": ["a", "b"]}]`:                  "filesHash",
		} {
			c.Equal(strings.Contains(b.start(a, fields).want(http.StatusBadRequest, want).body, "hunter2"), false)
		}
		c.Equal(strings.Contains(fmt.Sprint(a.Audited("e2b-start-build")), "hunter2"), false)
		testBuild{"app", "x"}.start(a, "").want(http.StatusNotFound)
		result, _ := b.outcome(a)
		c.Equal(result, "waiting")
	})
}

func TestABuildOnASnapshotKeepsTheOwnersThatItsUserSaw(t *testing.T) {
	inCluster(t, func(c *cluster) {
		a := c.start("a")
		source := a.create("")
		source.sh("write mine x")
		source.control("POST /sandboxes/ID/snapshots", `{"name": "snap"}`).want(http.StatusCreated)
		a.build("app", `"fromTemplate": "snap", "steps": [{"type": "USER", "args": ["nobody"]}]`)

		// A fake guest cannot give the workspace's directory away, so it is the stored owner that tells.
		owner := func(b *box) (stored, shown vfs.Owner) {
			reader := must(control.Read(ctx, a.Store, volume.Spec{Workspace: "_private." + b.ID}))
			defer reader.Close()
			tree := vfs.New(reader)
			stored, owners := must(tree.Resolve(ctx, "/mine")).Owner, must(tree.MapOwner(ctx, vfs.Owner{UID: 1000, GID: 1000}))
			return stored, owners.Swap(stored)
		}
		_, seen := owner(source)
		stored, _ := owner(a.create(`"templateID": "app"`))
		c.Equal(stored, seen)
	})
}

func TestAVolumeOrATemplateOfOneNamespaceIsUnknownToAnother(t *testing.T) {
	inCluster(t, func(c *cluster) {
		a := c.start("a")
		v, b := a.newVolume("data"), a.register("app")
		a.send(b.offer(a, "1", false), c.Tar(fleet.Files{"a": "ours"}).String()).want(http.StatusOK)
		rival := *a
		rival.key = rivalKey
		rival.call("GET /volumecontent/"+v.ID+"/dir?path=/", "").want(http.StatusNotFound)
		rival.call("GET /templates/app/builds/"+b.ID+"/status", "").want(http.StatusNotFound)
		b.start(&rival, "").want(http.StatusNotFound)
		c.Equal(rival.call("GET /volumes", "").body+rival.call("GET /v2/templates", "").body, "[]\n[]\n")
		rival.register("app").offer(&rival, "1", false)
	})
}

package e2b_test

import (
	"fmt"
	"io"
	"net/http"
	"strings"
	"sync"
	"testing"
	"time"

	"wsfs/internal/storage/volume"
	"wsfs/internal/testenv/fleet"
)

// testVolume is a volume as an SDK knows it.
type testVolume struct {
	ID    string `json:"volumeID"`
	Token string `json:"token"`
}

func (n *node) newVolume(name string) (v testVolume) {
	n.cluster.Helper()
	n.call("POST /volumes", `{"name": "`+name+`"}`).want(http.StatusCreated, `"name":"`+name).into(&v)
	return v
}

// at makes a request, such as "GET file?path=a", with the volume's token alone.
func (v testVolume) at(n *node, request, body string) answer {
	return n.send(strings.Replace(request, " ", " /volumecontent/"+v.ID+"/", 1), body, "Authorization", "Bearer "+v.Token)
}

func TestVolumesAreWorkspaces(t *testing.T) {
	inCluster(t, func(c *cluster) {
		a := c.start("a")
		a.create("") // whose private workspace is no volume
		v, other := a.newVolume("my.data"), a.newVolume("other")
		a.call("POST /volumes", `{"name": "my.data"}`).want(http.StatusConflict)
		a.call("POST /volumes", `{"name": "_vm.x"}`).want(http.StatusBadRequest, "volume name")
		c.Equal(a.call("GET /volumes", "").body, fmt.Sprintf(`[{"volumeID":%q,"name":"my.data"},{"volumeID":%q,"name":"other"}]`+"\n", v.ID, other.ID))
		a.call("GET /volumes/"+v.ID, "").want(http.StatusOK, v.Token)
		a.send("GET /volumes/"+v.ID, "", "X-API-Key", rivalKey).want(http.StatusNotFound)
		a.send("DELETE /volumes/"+v.ID, "", "Authorization", "Bearer "+v.Token).want(http.StatusUnauthorized)
		testVolume{v.ID, other.Token}.at(a, "GET dir?path=/", "").want(http.StatusUnauthorized)

		v.at(a, "PUT file?path=note", "kept").want(http.StatusCreated)
		c.Equal(a.Workspace("my.data"), fleet.Files{"note": "kept"})
		c.Equal(len(must(a.rest.Snapshots(ctx, "my.data"))), 0)
		e := a.Audited("e2b-write-volume-file")[0]
		c.Equal([]string{e.Actor, e.Workspace, e.Target}, []string{ourKey, "my.data", "note"})

		a.call("DELETE /volumes/"+v.ID, "").want(http.StatusNoContent)
		a.newVolume("my.data")
		a.call("DELETE /volumes/"+v.ID, "").want(http.StatusNotFound)
		v.at(a, "GET dir?path=/", "").want(http.StatusNotFound)
	})
}

func TestTheContentsOfAVolume(t *testing.T) {
	for _, mounted := range []bool{false, true} {
		inCluster(t, func(c *cluster) {
			a, b := c.start("a"), c.start("b")
			v := a.newVolume("data")
			if mounted {
				a.create(`"volumeMounts": [{"name": "data", "path": "/mnt"}]`)
			}
			large := strings.Repeat("0123456789", 110_000)
			for _, step := range []struct {
				request, body string
				status        int
				want          string
			}{
				{"PUT file?path=/a/b/c", "x", 404, "not found"},
				{"POST dir?path=/a/b", "", 404, "not found"},
				{"POST dir?path=/a/b&force=true&mode=448&uid=7", "", 201, `"type":"directory","path":"/a/b","size":0,"mode":448,"uid":7,"gid":1000`},
				{"POST dir?path=/a/b", "", 409, "exists"},
				{"POST dir?path=/a/b&force=true&mode=511", "", 201, `"mode":448`},
				{"PUT file?path=/a/../a/f", large, 201, `{"name":"f","type":"file","path":"/a/f","size":1100000,"mode":420,"uid":1000,"gid":1000`},
				{"PUT file?path=/a/f", "refused", 409, "exists"},
				{"GET file?path=/a/f", "", 200, large},
				{"PUT file?path=/a/f/g&force=true", "x", 404, "not a directory"},
				{"POST dir?path=/a/f&force=true", "", 409, "exists"},
				{"PUT file?path=/a&force=true", "x", 409, "is a directory"},
				{"PATCH path?path=/a/f", `{"uid": 0, "mode": 384}`, 200, `"mode":384,"uid":0,"gid":1000`},
				{"PUT file?path=/a/f&force=true", "", 201, `"size":0,"mode":384,"uid":0`},
				{"GET file?path=/a/f", "", 200, ""},
				{"GET path?path=/a/f", "", 200, `"size":0,"mode":384,"uid":0,"gid":1000`},
				{"PUT file?path=/x/y/z&force=true", "deep", 201, `"size":4`},
				{"GET dir?path=/x&depth=2", "", 200, `"path":"/x/y/z","size":4,"mode":420,"uid":1000`},
				{"GET dir?path=/a/f", "", 409, "not a directory"},
				{"GET file?path=/a", "", 409, "regular"},
				{"PATCH path?path=/none", "{}", 404, "not found"},
				{"PATCH path?path=/", `{"uid": 5}`, 400, "root"},
				{"PATCH path?path=/a", `{"mode": 65535}`, 400, "mode"},
				{"POST dir?path=/b&uid=-1", "", 400, "uid"},
				{"POST dir?force=true&path=/b/" + strings.Repeat("n", 256), "", 400, "too long"},
				{"GET path", "", 400, "path"},
				{"DELETE path?path=/..", "", 400, "root"},
				{"DELETE path?path=/a", "", 204, ""},
				{"DELETE path?path=/a", "", 404, "not found"},
			} {
				v.at(b, step.request, step.body).want(step.status, step.want)
			}
			var entries []struct{ Path string }
			v.at(b, "GET dir?path=/", "").into(&entries)
			c.Equal(fmt.Sprint(entries), "[{/x}]")
		})
	}
}

func TestDaemonsTakeTurnsAtAVolume(t *testing.T) {
	inCluster(t, func(c *cluster) {
		nodes := []*node{c.start("a"), c.start("b")}
		v := nodes[0].newVolume("data")
		var writers sync.WaitGroup
		statuses := make([]int, 6)
		for i := range statuses {
			writers.Go(func() { statuses[i] = v.at(nodes[i%2], fmt.Sprint("PUT file?path=", i), "x").status })
		}
		writers.Wait()
		c.Equal(statuses, []int{201, 201, 201, 201, 201, 201})
		c.Equal(len(nodes[0].Workspace("data")), 6)
	})
}

func TestAMountedVolumeIsTheWorkspace(t *testing.T) {
	inCluster(t, func(c *cluster) {
		a, other := c.start("a"), c.start("b")
		v := a.newVolume("data")
		const mount = `"volumeMounts": [{"name": "data", "path": "/mnt/data"}]`
		b := a.create(mount)
		v.at(other, "PUT file?path=in", "from outside\n").want(http.StatusCreated)
		c.Equal(b.sh("cat /mnt/data/in; write /mnt/data/out from inside; pwd"), "from outside\n/home/user\n")
		b.runCell("", "pwd").want(http.StatusOK, `"/home/user\n"`)
		v.at(other, "GET file?path=out", "").want(http.StatusOK, "from inside")
		b.control("GET /sandboxes/ID", "").want(http.StatusOK, `"volumeMounts":[{"name":"data","path":"/mnt/data"}]`)

		other.call("DELETE /volumes/"+v.ID, "").want(http.StatusConflict)
		other.call("POST /sandboxes", `{"templateID": "base", `+mount+`}`).want(http.StatusConflict, b.ID)
		a.call("POST /sandboxes", `{"templateID": "base", "volumeMounts": [{"name": "none", "path": "/a"}]}`).want(http.StatusBadRequest, "no volume none")
		a.call("POST /sandboxes", `{"templateID": "base", "volumeMounts": [{"name": "data", "path": "/a"}, {"name": "second", "path": "/b"}]}`).
			want(http.StatusBadRequest, "volumeMounts", "second", "one volume")
		b.control("DELETE /sandboxes/ID", "").want(http.StatusNoContent)
		c.Equal(other.create(mount).sh("cat /mnt/data/out"), "from inside\n")
	})
}

func TestANewHomeHasTheImagesFiles(t *testing.T) {
	inCluster(t, func(c *cluster) {
		a := c.start("a")
		a.Host.ImageFiles = map[string]string{"/home/user/.config/rc": "given\n"}
		b := a.create("")
		c.Equal(b.sh("cat .config/rc"), "given\n")
		initial := must(a.Store.Resolve(ctx, volume.Spec{Workspace: "_private." + b.ID, Snapshot: "created-" + b.ID}))
		c.Equal(int(initial.Root.Inodes), 3) // so no diff shows them
		b.sh("rm .config")
		must(a.Stop(ctx, b.ID))
		must(a.Start(ctx, b.ID))
		c.Equal(b.sh("ls ."), "")

		a.newVolume("data")
		c.Equal(a.create(`"volumeMounts": [{"name": "data", "path": "/home/user"}]`).sh("ls ."), "")
	})
}

func TestAnUploadToAVolumeIsWholeOrRefused(t *testing.T) {
	inCluster(t, func(c *cluster) {
		a := c.start("a")
		v := a.newVolume("data")
		request, token := "PUT /volumecontent/"+v.ID+"/file?path=note", []string{"Authorization", "Bearer " + v.Token}
		a.sendCutShort(request, "part", token...).want(http.StatusBadRequest, "cut short")
		a.send(request, zipped("text"), append(token, "Content-Encoding", "gzip")...).want(http.StatusBadRequest, "Content-Encoding")
		c.Equal(len(a.Workspace("data")), 0)

		body, send := io.Pipe()
		status := make(chan int)
		go func() { status <- a.open(request, body, token...).StatusCode }()
		must(io.WriteString(send, "for the old volume"))
		c.Pass(time.Second)
		a.call("DELETE /volumes/"+v.ID, "").want(http.StatusNoContent)
		a.newVolume("data")
		c.Check(send.Close())
		c.Equal([]int{<-status, len(a.Workspace("data"))}, []int{http.StatusNotFound, 0})
	})
}

package snapd_test

import (
	"net/http"
	"os"
	"path/filepath"
	"regexp"
	"testing"

	"wsfs/internal/testenv"
)

// halfWrite creates a sandbox that is in the middle of overwriting the good object
// data/NAME.
func (d *daemon) halfWrite(name string, flags ...string) {
	d.t.Helper()
	putObject(d.t, d.env, "data/"+name, "good")
	d.create(name, append(flags, "--mount", d.env.URL("data")+":/data")...)
	d.detach(name, "{ echo half; sleep 1000; } | tee /data/"+name)
	d.await(name, "[ $(stat -c %s /data/"+name+") = 5 ]")
}

// keptBeside checks that the object of halfWrite is unchanged, and that a command's
// output names a copy of what was written.
func (d *daemon) keptBeside(name, output string) {
	d.t.Helper()
	equal(d.t, "the object "+name, object(d.t, d.env, "data/"+name), "good")
	partial := regexp.MustCompile(`data/` + name + `\.partial-\w+`).FindString(output)
	if partial == "" {
		d.t.Fatalf("no partial copy of %s is named in %q", name, output)
	}
	equal(d.t, partial, object(d.t, d.env, partial), "half\n")
}

func TestAHalfWrittenFileReplacesNoObject(t *testing.T) {
	t.Parallel()
	d := newDaemon(t, testenv.S3(t), "--lease", "6s")
	d.halfWrite("expired", "--expire-paused", "1s")
	d.snapd("pause", "expired")

	endings := map[string][][]string{"stopped": {{"stop"}}, "killed": {{"kill"}}}
	if testenv.IsLong() { // package sandbox checks these on fake VMs
		endings["removed"], endings["cold"] = [][]string{{"pause"}, {"rm"}}, [][]string{{"pause"}, {"resume", "--cold"}}
	}
	for name, commands := range endings {
		d.halfWrite(name)
		output := ""
		for _, command := range commands {
			output = d.snapd(append(command, name)...)
		}
		d.keptBeside(name, output)
	}
	d.reaches("expired", "")
	d.keptBeside("expired", d.fails(1, "status", "expired"))

	// A notice is reported once, and stays in the description.
	if testenv.IsLong() {
		equal(t, "the next change", d.snapd("stop", "cold"), "cold is stopped\n")
		d.keptBeside("cold", d.snapd("status", "--json", "cold"))
	}
	d.keptBeside("stopped", d.snapd("status", "--json", "stopped"))

	o := d.try(nil, "snapd", "rm", "stopped", "absent", "killed")
	equal(t, "what one rm has removed", o.stdout, "stopped is removed\nkilled is removed\n")
	equal(t, "its status", o.status, 1)
	contains(t, o.stderr, "no sandbox absent")
	d.nothingRemains()
}

func TestWhatCannotBeUploadedIsKept(t *testing.T) {
	testenv.Long(t) // package sandbox checks this on fake VMs
	t.Parallel()
	proxy := testenv.S3(t).Proxy(t)
	d := newDaemon(t, proxy.Env)
	keptHere := func(name, output string) {
		t.Helper()
		path := regexp.MustCompile(`/\S+/unpublished/` + name + `-\w+/\w+`).FindString(output)
		contains(t, output, proxy.Env.URL("data/"+name), filepath.Join(d.stateDir, "unpublished"))
		equal(t, path, string(must(os.ReadFile(path))), "half\n")
	}
	refuseUploads := testenv.Fault{Method: http.MethodPut, Path: "/data/", Status: http.StatusForbidden}

	d.halfWrite("paused")
	d.halfWrite("running")
	d.snapd("pause", "paused")
	proxy.Set(refuseUploads)
	contains(t, d.fails(1, "rm", "paused"), "stays paused", "--force")
	output := d.fails(1, "rm", "running")
	contains(t, output, "is removed, but")
	keptHere("running", output)

	// Not even --force gives the file up while the store withholds it.
	proxy.Set(testenv.Fault{Method: http.MethodGet, Path: "heads/_vm.", Status: http.StatusForbidden})
	contains(t, d.fails(1, "kill", "paused"), "stays paused")
	proxy.Set(refuseUploads)
	keptHere("paused", d.snapd("rm", "--force", "paused"))

	proxy.Set()
	d.halfWrite("crashed")
	d.crashHost()
	d = d.serve()
	// A bucket that has gone does not keep a sandbox from its disk.
	proxy.Set(testenv.Fault{Path: "prefix=data", Status: http.StatusForbidden})
	d.keptBeside("crashed", d.snapd("start", "crashed"))
	d.sh("crashed", "ls /data || true")
	contains(t, d.snapd("status", "crashed"), "access denied")
}

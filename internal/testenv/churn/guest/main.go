// Command guest runs a churn.Worker in the working directory of a sandbox.
//
//	guest SEED
//
// It works, partly while the agent hears nothing, and then puts the gob of its trees.Tree into
// /tmp/worked. Once that file is removed, it writes only through mappings, and makes /tmp/mapped in
// the same way. It ends when that is removed too.
package main

import (
	"bytes"
	"encoding/gob"
	"errors"
	"log"
	"os"
	"runtime"
	"strconv"
	"strings"
	"time"

	"golang.org/x/sys/unix"

	"wsfs/internal/testenv/churn"
	"wsfs/internal/testenv/trees"
)

// cgroups is where this program mounts the kernel's own root, of which jobs see only a part.
const cgroups = "/dev/all-cgroups"

func check(err error) {
	if err != nil {
		log.Fatal(err)
	}
}

func main() {
	seed, err := strconv.ParseUint(os.Args[1], 10, 64)
	check(err)
	w := churn.New(".", seed)
	defer w.Close()
	for began := time.Now(); time.Since(began) < 3*time.Second; time.Sleep(50 * time.Millisecond) { // past the mirror's first turn
		w.Work(10)
	}
	check(whileTheAgentIsFrozen(func() error {
		err := w.Flood()
		w.Work(100)
		return err
	}))
	check(w.Map("mapped"))
	w.WriteMapped()
	publish("/tmp/worked")
	w.WriteMapped()
	publish("/tmp/mapped")
}

// whileTheAgentIsFrozen leaves the jobs' cgroup meanwhile, which the agent may have just frozen.
func whileTheAgentIsFrozen(do func() error) error {
	set := func(path, value string) { check(os.WriteFile(cgroups+path, []byte(value), 0)) }
	runtime.LockOSThread() // a namespace belongs to one thread
	outermost, err := os.Open("/proc/2/ns/cgroup")
	check(err)
	defer outermost.Close()
	check(errors.Join(unix.Setns(int(outermost.Fd()), unix.CLONE_NEWCGROUP), os.MkdirAll(cgroups, 0o755), unix.Mount("cgroup", cgroups, "cgroup2", 0, "")))
	defer func() { check(unix.Unmount(cgroups, 0)) }()
	own, err := os.ReadFile("/proc/thread-self/cgroup")
	check(errors.Join(err, os.MkdirAll(cgroups+"/agent", 0o755)))
	set("/cgroup.procs", "0")
	set("/agent/cgroup.procs", "1")
	set("/agent/cgroup.freeze", "1")
	err = do()
	set("/agent/cgroup.freeze", "0")
	set("/cgroup.procs", "1")
	set(strings.TrimSpace(strings.TrimPrefix(string(own), "0::"))+"/cgroup.procs", "0")
	return err
}

func publish(path string) {
	tree, err := trees.Read(".")
	check(err)
	var encoded bytes.Buffer
	check(errors.Join(gob.NewEncoder(&encoded).Encode(tree), os.WriteFile(path+".new", encoded.Bytes(), 0o644), os.Rename(path+".new", path)))
	for ; err == nil; _, err = os.Stat(path) {
		time.Sleep(100 * time.Millisecond)
	}
}

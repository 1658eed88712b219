package main

import (
	"bufio"
	"context"
	"fmt"
	"os"
	"path/filepath"
	"runtime/debug"
	"syscall"

	"wsfs/internal/storage/volume"
	"wsfs/internal/testenv"
	"wsfs/internal/workspace/vfs"
)

const diffResidentLimit = 200 << 20

// diffScript prints the changes that the Python client gets, as the command does.
const diffScript = `import sys, wsfs
for change in wsfs.Client().workspace(sys.argv[1]).changes(sys.argv[2]):
    print(f"{change.kind:8}  {change.path}")`

// A diffCase is two specs, and the line that each change between them should have.
type diffCase struct {
	from, to string
	line     func(i int) string
}

func flatName(i int) string { return fmt.Sprintf("file%07d", i) }

// diffRow has all its files in one directory, which no walk can take a part at a time.
func diffRow(s *scope) {
	s.snapshotsToDiff(s.newBucket())
	lines := func(format string) func(int) string {
		return func(i int) string { return fmt.Sprintf(format, flatName(i)) }
	}
	added := diffCase{"w@empty", "w@added", lines("added     %s")}
	command := func(name string, c diffCase) contender {
		return contender{"command, " + name, slow, func(s *scope) {
			s.emptyCache()
			s.diffBy(c, "wsfs", "diff")
		}}
	}
	contenders := []contender{
		command("added", added),
		command("removed", diffCase{"w@added", "w@empty", lines("removed   %s")}),
		command("modified", diffCase{"w@added", "w@modified", lines("modified  %s (content, mtime)")}),
		command("moved", diffCase{"w@modified", "w@moved", lines("renamed   %[1]s -> moved-%[1]s")}),
		{"Go client, added", slow, func(s *scope) { s.diffByClient(added) }},
	}
	if python := filepath.Join(s.repo, ".tools", "python-env", "bin", "python"); exists(python) {
		contenders = append(contenders, contender{"Python client, added", slow, func(s *scope) {
			s.serveSnapd("--accel", "tcg")
			s.setenv("PYTHONPATH=" + filepath.Join(s.repo, "sdk", "python"))
			s.diffBy(added, python, "-c", diffScript)
		}})
	} else {
		s.result.notef("The Python client was left out: `make test-python` installs what it needs.")
	}
	s.alternate(contenders...)
	s.result.notef("Each diff has %d files of one directory, and starts with an empty cache.", s.manyFiles)
	for _, c := range contenders {
		s.result.ceiling("peak resident memory, "+c.name, key{c.name, "peak resident"}, under, diffResidentLimit)
	}
	s.result.ceiling("peak resident memory, snapd", key{"Go client, added", "peak resident of snapd"}, under, diffResidentLimit)
}

func exists(name string) bool {
	_, err := os.Stat(name)
	return err == nil
}

// snapshotsToDiff makes the workspace w, and takes a snapshot after each change to all of its files.
// It needs no mount, which would take many times as long.
func (s *scope) snapshotsToDiff(env *testenv.Env) {
	progress("%s: making snapshots of %d files", s.result.name, s.manyFiles)
	store := must(volume.OpenStore(s.ctx, volume.Config{Store: env.Config, StateDir: s.emptyCache()}))
	defer store.Close()
	tree := must(vfs.Open(s.ctx, store, "w", vfs.Options{Options: volume.Options{Create: true}}))
	defer tree.Writer().Abandon()
	snapshot := func(name string, files int, change func(name string)) {
		for i := range files {
			change(flatName(i))
		}
		must(tree.Writer().Snapshot(s.ctx, volume.Snapshot{Name: name, Kind: volume.KindUser}))
	}
	snapshot("empty", 0, nil)
	snapshot("added", s.manyFiles, func(name string) {
		must(tree.Create(s.ctx, vfs.RootIno, name, vfs.Inode{Mode: syscall.S_IFREG | 0o644}))
	})
	snapshot("modified", s.manyFiles, func(name string) {
		must(tree.SetAttr(s.ctx, must(tree.Lookup(s.ctx, vfs.RootIno, name)).Ino, vfs.SetSize|vfs.SetMtimeNow, vfs.Inode{Size: 1}))
	})
	snapshot("moved", s.manyFiles, func(name string) {
		must(tree.Rename(s.ctx, vfs.RootIno, name, vfs.RootIno, "moved-"+name, 0))
	})
	check(tree.Close(s.ctx))
}

// diffBy measures a command that takes two specs, and prints their diff.
func (s *scope) diffBy(c diffCase, args ...string) {
	ctx, cancel := context.WithTimeout(s.ctx, commandLimit)
	defer cancel()
	out := must(os.Create(s.path("diff")))
	defer out.Close()
	cmd := s.command(ctx, append(args, c.from, c.to))
	cmd.Stdout, cmd.Stderr = out, os.Stderr
	forgetOwnPeak() // a child's peak starts as its parent's
	s.time("time", func() { check(cmd.Run()) })
	s.record("peak resident", inBytes, float64(cmd.ProcessState.SysUsage().(*syscall.Rusage).Maxrss<<10))

	must(out.Seek(0, 0))
	count := 0
	for lines := bufio.NewScanner(out); lines.Scan(); count++ {
		expect("a line", lines.Text(), c.line(count))
	}
	expect("the number of lines", count, s.manyFiles)
}

// diffByClient measures a daemon, and this process as its client.
func (s *scope) diffByClient(c diffCase) {
	d, count := s.serveSnapd("--accel", "tcg"), 0
	forgetOwnPeak()
	s.time("time", func() {
		for change, err := range d.api.Changes(s.ctx, c.from, c.to) {
			expect("a change", fmt.Sprintf("%-8s  %s", must(change, err).Kind, change.Path), c.line(count))
			count++
		}
	})
	expect("the number of changes", count, s.manyFiles)
	s.record("peak resident", inBytes, procBytes("/proc/self/status", "VmHWM"))
	s.record("peak resident of snapd", inBytes, d.peakResident())
}

// forgetOwnPeak lowers this process's peak resident memory to what it needs now.
func forgetOwnPeak() {
	debug.FreeOSMemory()
	check(os.WriteFile("/proc/self/clear_refs", []byte("5"), 0))
}

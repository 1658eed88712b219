package fakevm

import (
	"bytes"
	"errors"
	"fmt"
	"os"
	"path"
	"slices"
	"strconv"
	"strings"
	"syscall"
	"time"

	"wsfs/internal/guest/proto"
	"wsfs/sandbox/vmm"
)

// command is a name and its arguments.
type command []string

// process is a job while it runs one command.
type process struct {
	*Machine
	job  *job
	args []string
}

// commands is described in the package comment. One that returns blocked must not have had
// an effect that its repeat would double.
var commands = map[string]func(process) error{
	":":     func(process) error { return nil },
	"echo":  func(p process) error { return p.job.print(stdout, p.line(0)) },
	"warn":  func(p process) error { return p.job.print(stderr, p.line(0)) },
	"exit":  func(p process) error { p.job.exit(p.number(0)); return nil },
	"set":   func(p process) error { p.job.Vars[p.arg(0)] = p.arg(1); return nil },
	"chmod": func(process) error { return nil }, // there are no permissions
	"trap":  func(p process) error { p.job.Traps = true; return nil },

	"hostname": func(p process) error { return p.printf("%s\n", p.Name) },
	"pwd":      func(p process) error { return p.printf("%s\n", p.job.Dir) },
	"id":       func(p process) error { return p.printf("%d:%d\n", p.job.User.UID, p.job.User.GID) },
	"size":     func(p process) error { return p.printf("%d %d\n", p.job.Size.Rows, p.job.Size.Cols) },

	"write":  func(p process) error { return p.writeFile(p.path(0), replacing, 0o644, p.line(1)) },
	"append": func(p process) error { return p.writeFile(p.path(0), appending, 0o644, p.line(1)) },
	"mkdir":  func(p process) error { return p.mkdirAll(p.path(0), 0o755) },
	"rm":     func(p process) error { return p.remove(p.path(0), true) },

	"flood": process.flood, "sleep": process.sleep, "read": process.read, "tick": process.tick,
	"loop": process.loop, "oom": process.oom,
	"cat": process.cat, "ls": process.ls, "open": process.keepOpen, "put": process.put,
	"sync": process.sync, "fill": process.fill,
	"dirty": process.dirtyPages, "touch": func(p process) error { return p.touch() },
	"httpd": process.httpd, "connect": process.connectOut,
	"python3": process.interpret, "node": process.interpret, markCommand: process.mark, "event": process.event,
}

func parseArgv(argv []string) ([]command, error) {
	const script, execArgs = 2, 4 // in: sh -c SCRIPT NAME ARGS...
	isShell := len(argv) > script && path.Base(argv[0]) == "sh"
	switch {
	case len(argv) == script+2 && slices.Equal(argv[:script+1], []string{"/bin/bash", "-l", "-c"}):
		return parseScript(argv[script+1]), nil
	case isShell && len(argv) > execArgs && strings.Contains(argv[script], `exec "$@"`):
		return []command{{argv[execArgs]}}, nil
	case isShell && len(argv) > execArgs && strings.Contains(argv[script], `-c "$1"`):
		return parseScript(argv[execArgs]), nil
	case isShell:
		return parseScript(argv[script]), nil
	case commands[argv[0]] == nil:
		return nil, proto.Errorf(proto.CodeNoCommand, "%q is not on the sandbox's PATH", argv[0])
	}
	return []command{argv}, nil
}

func parseScript(script string) (list []command) {
	for line := range strings.FieldsFuncSeq(script, func(r rune) bool { return r == ';' || r == '\n' }) {
		if words := strings.Fields(line); len(words) > 0 {
			list = append(list, words)
		}
	}
	return list
}

func (m *Machine) execute(j *job, c command) error {
	run := commands[c[0]]
	if run == nil {
		return errors.New("not found")
	}
	p := process{Machine: m, job: j}
	for _, word := range c[1:] {
		p.args = append(p.args, os.Expand(word, func(name string) string { return j.Vars[name] }))
	}
	return run(p)
}

// arg returns "" for an argument that is missing.
func (p process) arg(i int) string {
	if i >= len(p.args) {
		return ""
	}
	return p.args[i]
}

// number returns 0 for an argument that is not one.
func (p process) number(i int) int {
	n, _ := strconv.Atoi(p.arg(i))
	return n
}

func (p process) path(i int) string {
	if path.IsAbs(p.arg(i)) {
		return p.arg(i)
	}
	return path.Join(p.job.Dir, p.arg(i))
}

// line joins the arguments from the i'th on.
func (p process) line(i int) []byte {
	return []byte(strings.Join(p.args[min(i, len(p.args)):], " ") + "\n")
}

func (p process) printf(format string, args ...any) error {
	return p.job.print(stdout, fmt.Appendf(nil, format, args...))
}

func (p process) flood() error {
	size := min(p.number(0), proto.MaxChunk)
	err := p.job.print(stdout, bytes.Repeat([]byte("x"), size))
	if left := p.number(0) - size; err == nil && left > 0 {
		p.job.prepend(command{"flood", strconv.Itoa(left)})
	}
	return err
}

func (p process) sleep() error {
	length, err := time.ParseDuration(p.arg(0) + "s")
	if err != nil {
		return err
	}
	if p.job.WakeAt == 0 {
		p.job.WakeAt = p.runningTime() + length
	}
	if left := p.job.WakeAt - p.runningTime(); left > 0 {
		return blocked{never, left}
	}
	p.job.WakeAt = 0
	return nil
}

func (p process) read() error {
	line, ok, err := p.job.readLine()
	if err == nil && !ok {
		p.job.exit(1)
	}
	p.job.Vars[p.arg(0)] = line
	return err
}

func (p process) tick() error {
	count, _ := strconv.Atoi(p.job.Vars["ticks"]) // it is unset at first
	count++
	p.job.Vars["ticks"] = strconv.Itoa(count)
	if p.host.OnTick != nil {
		p.host.OnTick(Tick{Host: p.host.Name, PID: p.pid, Hostname: p.Name, Label: p.arg(0), Count: count, At: time.Now()})
	}
	return nil
}

func (p process) loop() error {
	p.job.Todo = slices.Concat(p.job.Todo, []command{{"loop"}}, p.job.Todo)
	return nil
}

func (p process) oom() error {
	p.job.OutOfMemory = true
	if p.arg(0) != "child" {
		p.job.signal(syscall.SIGKILL)
	}
	return nil
}

func (p process) cat() error {
	if len(p.args) == 0 {
		return p.copyStdin()
	}
	var all []byte
	for i := range p.args {
		data, err := p.readFile(p.path(i))
		if err != nil {
			return err
		}
		all = append(all, data...)
	}
	return p.job.print(stdout, all)
}

func (p process) copyStdin() error {
	j := p.job
	for len(j.Stdin) > 0 {
		size := min(len(j.Stdin), proto.MaxChunk)
		if err := j.print(stdout, j.Stdin[:size]); err != nil {
			return err
		}
		j.Stdin = j.Stdin[size:]
	}
	if j.StdinOpen {
		return until(func() bool { return len(j.Stdin) > 0 || !j.StdinOpen })
	}
	return nil
}

func (p process) ls() error {
	names, err := p.list(p.path(0))
	if err != nil || len(names) == 0 {
		return err
	}
	return p.printf("%s\n", strings.Join(names, "\n"))
}

func (p process) keepOpen() error {
	f, err := p.open(p.path(0), appending, 0o644)
	if err == nil {
		p.job.Files = append(p.job.Files, f)
	}
	return err
}

func (p process) put() (err error) {
	for _, f := range p.job.Files {
		err = errors.Join(err, p.filesystemOf(f).append(f, p.line(0)))
	}
	return err
}

func (p process) sync() (err error) {
	for i := range p.args {
		err = errors.Join(err, p.withFile(p.path(i), syscall.O_RDONLY, 0, filesystem.sync))
	}
	if len(p.args) > 0 {
		return err
	}
	for _, f := range p.job.Files {
		err = errors.Join(err, p.filesystemOf(f).sync(f))
	}
	return errors.Join(err, p.syncDisk())
}

func (p process) dirtyPages() error {
	for i := range int64(p.number(0)) {
		p.dirty(memorySize(p.shape)/2/vmm.PageSize + i)
	}
	return nil
}

func (p process) fill() error {
	if err := p.Disk.create(p.path(0), syscall.S_IFREG|0o644); err != nil {
		return err
	}
	p.Disk.Files[p.path(0)].Reserved = p.Disk.free()
	return nil
}

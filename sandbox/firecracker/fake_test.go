package firecracker

import (
	"bufio"
	"cmp"
	"encoding/json"
	"errors"
	"fmt"
	"io"
	"maps"
	"net"
	"net/http"
	"os"
	"path/filepath"
	"regexp"
	"slices"
	"strings"
	"sync"
	"syscall"
	"testing"
	"unsafe"

	"golang.org/x/sys/unix"
)

// Files that a test puts into a VM's directory to make the fake misbehave.
const (
	faultNoSeccomp = "fault-no-seccomp"
	faultDiskFull  = "fault-disk-full"
	faultSlowPause = "fault-slow-pause"
	faultUpgraded  = "fault-upgraded"
)

// formats has the snapshot format of each release that the fake can play.
var formats = map[string]string{"1.16.1": "10.1.0", "1.17.0": "11.0.0", "1.18.0": "12.0.0"}

// TestMain turns this program into a fake when it runs under a name such as
// firecracker-v1.16.1 or jailer-v1.16.1.
func TestMain(m *testing.M) {
	name, version, _ := strings.Cut(filepath.Base(os.Args[0]), "-v")
	switch args := os.Args[1:]; {
	case name != "firecracker" && name != "jailer":
		os.Exit(m.Run())
	case args[0] == "--version":
		fmt.Println("Firecracker v" + version)
	case args[0] == "--snapshot-version":
		fmt.Println("v" + formats[version])
	case name == "jailer":
		fakeJailer(version, args)
	default:
		fakeFirecracker(version, args)
	}
}

func must[T any](value T, err error) T {
	if err != nil {
		panic(err)
	}
	return value
}

func exists(path string) bool {
	_, err := os.Stat(path)
	return err == nil
}

func option(args []string, name string) string { return args[slices.Index(args, name)+1] }

func fakeJailer(version string, args []string) {
	if !strings.HasSuffix(option(args, "--exec-file"), version) {
		panic("this jailer is from another release")
	}
	root := filepath.Join(option(args, "--chroot-base-dir"), filepath.Base(option(args, "--exec-file")), option(args, "--id"), "root")
	var uid, gid int
	must(fmt.Sscan(option(args, "--uid")+" "+option(args, "--gid"), &uid, &gid))
	must(0, errors.Join(os.Chown(root, uid, gid), syscall.Chroot(root), os.Chdir("/"), syscall.Setgid(gid), syscall.Setuid(uid)))
	fakeFirecracker(version, args[slices.Index(args, "--")+1:])
}

func fakeFirecracker(version string, args []string) {
	if exists(faultUpgraded) {
		version = "1.17.0"
	}
	if !slices.Contains(args, "--no-seccomp") && !exists(faultNoSeccomp) {
		allow := unix.SockFprog{Len: 1, Filter: &unix.SockFilter{Code: unix.BPF_RET, K: unix.SECCOMP_RET_ALLOW}}
		_, _, _ = syscall.RawSyscall(unix.SYS_PRCTL, unix.PR_SET_NO_NEW_PRIVS, 1, 0)
		_, _, _ = syscall.RawSyscall(unix.SYS_SECCOMP, unix.SECCOMP_SET_MODE_FILTER, unix.SECCOMP_FILTER_FLAG_TSYNC, uintptr(unsafe.Pointer(&allow)))
	}
	panic(http.Serve(must(net.Listen("unix", option(args, "--api-sock"))), &fake{version: version, state: "new", config: map[string]object{"format": {"version": formats[version]}}}))
}

// members is what Firecracker's API description says of a request: a pattern for
// each member's JSON. A name that ends in ? may be left out, and no other is allowed.
type members map[string]string

const (
	text    = `"[^"]+"`
	boolean = `true|false`
	number  = `"0x[0-9a-f]+"`
	leaf    = `\{"flags":\d+,"leaf":` + number + `,"modifiers":\[\{"bitmap":"0b[01x]{32}","register":"e[a-d]x"\}\],"subleaf":` + number + `\}`
)

// requests holds those that a driver may make, with the states that allow them.
// Deprecated members are left out.
var requests = map[string]struct {
	states string
	body   members
}{
	"PUT /machine-config": {"new configured", members{"mem_size_mib": `[1-9]\d*`, "vcpu_count": `[1-9]|[12]\d|3[0-2]`, "smt?": boolean}},
	"PUT /cpu-config":     {"new configured", members{"cpuid_modifiers?": `\[(` + leaf + `,?)*\]`}},
	"PUT /boot-source":    {"new configured", members{"kernel_image_path": text, "initrd_path?": text, "boot_args?": text}},
	"PUT /drives":         {"new configured", members{"drive_id": `"\w+"`, "is_root_device": boolean, "is_read_only": boolean, "path_on_host": text, "cache_type?": `"Unsafe"|"Writeback"`}},
	"PUT /vsock":          {"new configured", members{"guest_cid": `[3-9]|[1-9]\d+`, "uds_path": text}},
	"PUT /actions":        {"configured", members{"action_type": `"InstanceStart"`}},
	"PATCH /vm":           {"Resumed Paused", members{"state": `"Paused"|"Resumed"`}},

	"PUT /snapshot/create": {"Paused", members{"mem_file_path": text, "snapshot_path": text, "snapshot_type?": `"Full"`}},
	"PUT /snapshot/load": {"new", members{
		"snapshot_path": text, "mem_backend": `\{"backend_path":` + text + `,"backend_type":"File"\}`, "resume_vm?": boolean,
	}},
}

func (m members) check(body object) error {
	rest := maps.Clone(body)
	for name, pattern := range m {
		name, optional := strings.CutSuffix(name, "?")
		value, given := body[name]
		if encoded := must(json.Marshal(value)); (given || !optional) && !regexp.MustCompile(`^(`+pattern+`)$`).Match(encoded) {
			return fmt.Errorf("%s cannot be %s", name, encoded)
		}
		delete(rest, name)
	}
	if len(rest) > 0 {
		return fmt.Errorf("unknown members %v", rest)
	}
	return nil
}

// fake acts as Firecracker 1.16 does. Its guest's memory is what the host has
// sent it, and it greets each connection with the port and that memory.
type fake struct {
	version string

	mu     sync.Mutex
	state  string
	config map[string]object // by path, and the snapshot format
	memory []byte
	reset  bool // a snapshot has queued one since the pause
	deaf   bool // it was resumed without
}

func (f *fake) ServeHTTP(w http.ResponseWriter, r *http.Request) {
	f.mu.Lock()
	defer f.mu.Unlock()
	w.Header().Set("Content-Type", "application/json")
	if r.Method == http.MethodGet && r.URL.Path == "/" {
		state := cmp.Or(map[string]string{"Paused": "Paused", "Resumed": "Running"}[f.state], "Not started")
		fmt.Fprintf(w, `{"id":"fake","state":%q,"vmm_version":%q,"app_name":"Firecracker"}`, state, f.version)
	} else if err := f.handle(r); err != nil {
		fmt.Println("Received Error. Message:", err)
		w.WriteHeader(http.StatusBadRequest)
		must(0, json.NewEncoder(w).Encode(object{"fault_message": err.Error()}))
	} else {
		w.WriteHeader(http.StatusNoContent)
	}
}

func (f *fake) handle(r *http.Request) error {
	var body object
	if err := json.Unmarshal(must(io.ReadAll(r.Body)), &body); err != nil || r.ContentLength < 0 {
		return errors.New("the body must be JSON, with a Content-Length")
	}
	field := func(name string) string { return fmt.Sprint(body[name]) }
	path := strings.TrimSuffix(r.URL.Path, "/"+field("drive_id"))
	rules := requests[r.Method+" "+path]
	if !slices.Contains(strings.Fields(rules.states), f.state) {
		return fmt.Errorf("there is no such request in the state %s", f.state)
	}
	if err := rules.body.check(body); err != nil {
		return err
	}
	switch path {
	case "/actions":
		source := f.config["/boot-source"]
		return errors.Join(canOpen(source["kernel_image_path"], os.O_RDONLY), canOpen(source["initrd_path"], os.O_RDONLY), f.run())
	case "/vm":
		if f.state = field("state"); f.state == "Resumed" {
			f.deaf, f.reset = f.deaf || !f.reset, false
		} else if os.Remove(faultSlowPause) == nil {
			<-r.Context().Done()
		}
		return nil
	case "/snapshot/create":
		if f.reset = true; exists(faultDiskFull) {
			return syscall.ENOSPC
		}
		if err := os.WriteFile(field("snapshot_path"), must(json.Marshal(f.config)), 0o600); err != nil {
			return fmt.Errorf("Cannot perform open on the snapshot backing file: %w", err) //nolint:staticcheck // Firecracker's words
		}
		if err := os.WriteFile(field("mem_file_path"), f.memory, 0o600); err != nil {
			return errors.New("Cannot perform open on the memory backing file: Is a directory (os error 21)") //nolint:staticcheck // Firecracker's words
		}
		return nil
	case "/snapshot/load":
		f.memory = must(os.ReadFile(fmt.Sprint(body["mem_backend"].(object)["backend_path"])))
		own := f.config["format"]["version"]
		if json.Unmarshal(must(os.ReadFile(field("snapshot_path"))), &f.config) != nil || body["resume_vm"] != true {
			return errors.New("the snapshot is damaged")
		} else if f.config["format"]["version"] != own {
			return errors.New("the snapshot has another format")
		}
		return f.run()
	}
	f.state, f.config[r.URL.Path] = "configured", body
	return nil
}

func canOpen(path any, mode int) error {
	file, err := os.OpenFile(fmt.Sprint(path), mode, 0)
	if err != nil {
		return err
	}
	return file.Close()
}

func (f *fake) run() error {
	for _, device := range f.config {
		mode := os.O_RDWR
		if device["is_read_only"] == true {
			mode = os.O_RDONLY
		}
		if err := canOpen(device["path_on_host"], mode); err != nil && device["drive_id"] != nil {
			return err
		}
	}
	listener, err := net.Listen("unix", fmt.Sprint(f.config["/vsock"]["uds_path"]))
	if err != nil {
		return err
	}
	f.state = "Resumed"
	go func() {
		// At first the guest loses a request, and then it does not listen yet.
		lost := must(listener.Accept())
		defer lost.Close()
		_ = must(listener.Accept()).Close()
		for {
			go f.serveGuest(must(listener.Accept()))
		}
	}()
	return nil
}

func (f *fake) serveGuest(conn net.Conn) {
	defer conn.Close()
	for lines := bufio.NewScanner(conn); lines.Scan(); {
		f.mu.Lock()
		if port, ok := strings.CutPrefix(lines.Text(), "CONNECT "); ok && !f.deaf && f.state == "Resumed" {
			fmt.Fprintf(conn, "OK 1073741824\n%s:%s\n", port, f.memory)
		} else if !ok {
			f.memory = append(f.memory, lines.Text()...)
			fmt.Fprintln(conn, "kept")
		}
		f.mu.Unlock()
	}
}

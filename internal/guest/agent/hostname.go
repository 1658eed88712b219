package agent

import (
	"errors"
	"fmt"
	"io"
	"log"
	"os"
	"path/filepath"
	"slices"
	"strings"

	"golang.org/x/sys/unix"
)

const (
	hostnameFile = "/etc/hostname"
	hostsFile    = "/etc/hosts"

	// ownLineMark ends the one line of hostsFile that belongs to the agent.
	ownLineMark = "# this sandbox"
)

// prepareNameFiles brings the files that setHostname writes from the image onto the writable disk.
// That takes a sync for each, which is thus paid once for a template, and not by each sandbox.
func prepareNameFiles() {
	if _, err := os.Stat(hostnameFile); err != nil {
		_ = os.Remove(hostnameFile) // it may be a link that leads nowhere
	}
	for _, path := range []string{hostnameFile, hostsFile} {
		_ = editFile(path, func(text string) string { return text }) // setHostname reports what is wrong
	}
}

// setHostname names the guest. It only logs trouble with the files, since the sandbox must start
// whatever a job has done to them.
func setHostname(name string) error {
	if old, _ := os.Hostname(); old == name {
		return nil
	}
	for path, edit := range map[string]func(string) string{
		hostnameFile: func(string) string { return name + "\n" },
		hostsFile:    func(text string) string { return withOwnName(text, name) },
	} {
		err := editFile(path, edit)
		if errors.Is(err, unix.ENOSPC) || errors.Is(err, unix.EROFS) {
			err = coverFile(path, edit)
		}
		if err != nil {
			log.Printf("%s lacks the sandbox's name: %v", path, err)
		}
	}
	return os.NewSyscallError("set the host name", unix.Sethostname([]byte(name)))
}

// withOwnName returns a hosts file in which name and localhost resolve, and that has all lines of
// the old one except the agent's own.
func withOwnName(hosts, name string) string {
	// The width is fixed, so that another name moves no other line, and a power cut cannot harm one.
	own := fmt.Sprintf("127.0.0.1 %-63s %s\n", name, ownLineMark)
	var out strings.Builder
	hasLocalhost := false
	for line := range strings.Lines(hosts) {
		entry, _, _ := strings.Cut(line, "#")
		fields := strings.Fields(entry)
		if len(fields) == 2 && fields[0] == "127.0.0.1" && strings.TrimSpace(line[len(entry):]) == ownLineMark {
			line, own = own, ""
		} else if len(fields) > 1 && fields[0] == "127.0.0.1" && slices.Contains(fields, "localhost") {
			hasLocalhost = true
		}
		if out.WriteString(line); line != "" && !strings.HasSuffix(line, "\n") {
			out.WriteString("\n")
		}
	}
	if !hasLocalhost {
		out.WriteString("127.0.0.1 localhost\n::1 localhost\n")
	}
	return out.String() + own
}

// editFile changes a file in place, so that its owner, links and mounts stay. It makes one that is
// missing.
func editFile(path string, edit func(string) string) error {
	file, err := os.OpenFile(path, os.O_RDWR|os.O_CREATE|unix.O_NONBLOCK|unix.O_NOCTTY, 0o644)
	if err != nil {
		return err
	}
	defer file.Close()
	old, err := readWhole(file)
	if err != nil {
		return err
	}
	text := edit(old)
	if text == old {
		return nil
	}
	// The part beyond the old end goes first, so that a full disk leaves the file as it was.
	shared := min(len(old), len(text))
	if _, err := file.WriteAt([]byte(text[shared:]), int64(shared)); err != nil {
		return errors.Join(err, file.Truncate(int64(len(old))))
	}
	if _, err = file.WriteAt([]byte(text[:shared]), 0); err == nil && len(text) < len(old) {
		err = file.Truncate(int64(len(text)))
	}
	return err
}

// coverFile mounts an edited copy in memory over a file that the disk cannot change.
func coverFile(path string, edit func(string) string) error {
	file, err := os.OpenFile(path, os.O_RDONLY|unix.O_NONBLOCK|unix.O_NOCTTY, 0)
	if err != nil {
		return err
	}
	defer file.Close()
	old, err := readWhole(file)
	if err != nil || edit(old) == old {
		return err
	}
	inMemory := "/dev/." + filepath.Base(path)
	if err := os.WriteFile(inMemory, []byte(edit(old)), 0o644); err != nil {
		return err
	}
	return os.NewSyscallError("mount a copy", unix.Mount(inMemory, path, "", unix.MS_BIND, ""))
}

func readWhole(file *os.File) (string, error) {
	if info, err := file.Stat(); err != nil {
		return "", err
	} else if !info.Mode().IsRegular() || info.Size() > maxTable {
		return "", fmt.Errorf("it is not a regular file of at most %d MiB", maxTable>>20)
	}
	text, err := io.ReadAll(io.LimitReader(file, maxTable))
	return string(text), err
}

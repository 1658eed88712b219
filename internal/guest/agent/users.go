package agent

import (
	"fmt"
	"io"
	"os"
	"path/filepath"
	"slices"
	"strconv"
	"strings"
	"syscall"

	"wsfs/internal/guest/agent/fileworker"
	"wsfs/internal/guest/proto"
)

// account is a user as the guest's /etc/passwd and /etc/group describe it.
type account struct {
	syscall.Credential
	name, home, shell string
}

const (
	// defaultShell is that of a user who has none, or one that only refuses logins.
	defaultShell = "/bin/sh"

	// maxTable bounds what is read of a file in /etc.
	maxTable = 4 << 20
)

// lookupUser resolves NAME or UID, with an optional :GROUP or :GID. As in Docker, a UID need not be
// listed; it then gets group 0 and the home directory "/".
func lookupUser(spec string) (account, error) {
	return resolveUser(spec, readTable("/etc/passwd"), readTable("/etc/group"))
}

// readTable reads /etc/passwd or /etc/group. It cannot be blocked by a FIFO or a huge file that a
// job has put there.
func readTable(path string) string {
	file, err := os.OpenFile(path, os.O_RDONLY|syscall.O_NONBLOCK, 0)
	if err != nil {
		return ""
	}
	defer file.Close()
	if info, err := file.Stat(); err != nil || !info.Mode().IsRegular() {
		return ""
	}
	text, _ := io.ReadAll(io.LimitReader(file, maxTable))
	return string(text)
}

func parseID(text string) (uint32, bool) {
	id, err := strconv.ParseUint(text, 10, 32)
	return uint32(id), err == nil && id != 1<<32-1
}

// rows returns the lines of a table that have at least the given number of fields, with an ID in
// the third.
func rows(table string, fields int) (all [][]string) {
	for line := range strings.Lines(table) {
		if row := strings.Split(strings.TrimSpace(line), ":"); len(row) >= fields {
			if _, ok := parseID(row[2]); ok {
				all = append(all, row)
			}
		}
	}
	return all
}

// findRow returns the ID for a name or a number, and its row if it has one.
func findRow(all [][]string, want string) (id uint32, row []string, ok bool) {
	id, ok = parseID(want)
	for _, row := range all {
		if listed, _ := parseID(row[2]); ok && listed == id || !ok && row[0] == want {
			return listed, row, true
		}
	}
	return id, nil, ok || want == "root"
}

func resolveUser(spec, passwd, group string) (account, error) {
	user, primary, _ := strings.Cut(spec, ":")
	if user == "" {
		user = "0"
	}
	uid, row, ok := findRow(rows(passwd, 6), user)
	if !ok {
		return account{}, proto.Errorf(proto.CodeNoUser, "the guest's /etc/passwd has no user %.100q; give one that it has, or a number", user)
	}
	a := account{Credential: syscall.Credential{Uid: uid}, home: "/", shell: defaultShell}
	if row != nil {
		a.Gid, _ = parseID(row[3])
		a.name, a.home = row[0], row[5]
		if len(row) > 6 && filepath.IsAbs(row[6]) && !slices.Contains([]string{"nologin", "false", "true"}, filepath.Base(row[6])) {
			a.shell = row[6]
		}
	} else if uid == 0 {
		a.name, a.home = "root", "/root"
	}
	groups := rows(group, 4)
	if primary != "" {
		if a.Gid, _, ok = findRow(groups, primary); !ok {
			return account{}, proto.Errorf(proto.CodeNoUser, "the guest's /etc/group has no group %.100q; give one that it has, or a number", primary)
		}
		return a, nil
	}
	for _, row := range groups {
		if a.name != "" && slices.Contains(strings.Split(row[3], ","), a.name) {
			gid, _ := parseID(row[2])
			a.Groups = append(a.Groups, gid)
		}
	}
	return a, nil
}

// readNames returns the names of the first users and groups: no more than fit in a request to a worker.
func readNames() fileworker.Names {
	const maxNames, maxName = 1024, 32
	read := func(path string) map[uint32]string {
		names := map[uint32]string{}
		for _, row := range rows(readTable(path), 3) {
			if id, _ := parseID(row[2]); names[id] == "" && len(names) < maxNames && len(row[0]) <= maxName {
				names[id] = row[0]
			}
		}
		return names
	}
	return fileworker.Names{Users: read("/etc/passwd"), Groups: read("/etc/group")}
}

func probe(p proto.Probe) (proto.Features, error) {
	if p.AddUser != "" {
		if err := addUser("/", p.AddUser); err != nil {
			return proto.Features{}, fmt.Errorf("add the user %s: %w", p.AddUser, err)
		}
	}
	a, err := lookupUser(p.User)
	return proto.Features{FUSE: hasFUSE(), Account: proto.Account{UID: a.Uid, GID: a.Gid}, Groups: a.Groups}, err
}

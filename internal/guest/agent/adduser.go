package agent

import (
	"errors"
	"fmt"
	"io/fs"
	"os"
	"path/filepath"
	"strconv"
	"strings"
)

// firstUserID is where the UIDs of people begin.
const firstUserID = 1000

// addUser makes an account beneath root, unless one has that name. /etc/passwd changes last, so the
// next boot completes what was cut short.
func addUser(root, name string) error {
	passwd, group := filepath.Join(root, "etc/passwd"), filepath.Join(root, "etc/group")
	users := rows(readTable(passwd), 6)
	if _, _, found := findRow(users, name); found {
		return nil
	}
	groups := rows(readTable(group), 4)
	uid := freeID(users, groups)
	gid, _, hasGroup := findRow(groups, name)
	if !hasGroup {
		gid = uid
	}
	home, shell := "/home/"+name, "/bin/bash"
	if _, err := os.Lstat(filepath.Join(root, shell)); err != nil {
		shell = defaultShell
	}

	// The rule is there for a sudo that is installed later, too.
	rules := filepath.Join(root, "etc/sudoers.d")
	err := os.MkdirAll(rules, 0o755)
	if err == nil {
		err = os.WriteFile(filepath.Join(rules, "snapd-"+name), []byte(name+" ALL=(ALL:ALL) NOPASSWD: ALL\n"), 0o440)
	}
	if err == nil {
		err = makeHome(filepath.Join(root, home), uid, gid)
	}
	if err == nil && !hasGroup {
		err = addLine(group, fmt.Sprintf("%s:x:%d:", name, gid))
	}
	if err != nil {
		return err
	}
	// With "*" for a password, it needs no line in /etc/shadow.
	return addLine(passwd, fmt.Sprintf("%s:*:%d:%d::%s:%s", name, uid, gid, home, shell))
}

// freeID returns a number that is neither a UID nor a GID.
func freeID(users, groups [][]string) uint32 {
	taken := map[string]bool{}
	for _, row := range users {
		taken[row[2]], taken[row[3]] = true, true
	}
	for _, row := range groups {
		taken[row[2]] = true
	}
	id := firstUserID
	for taken[strconv.Itoa(id)] {
		id++
	}
	return uint32(id)
}

// makeHome leaves a directory that exists as it is.
func makeHome(dir string, uid, gid uint32) error {
	if _, err := os.Lstat(dir); !errors.Is(err, fs.ErrNotExist) {
		return err
	} else if err := os.MkdirAll(dir, 0o755); err != nil {
		return err
	}
	return os.Lchown(dir, int(uid), int(gid))
}

func addLine(path, line string) error {
	return editFile(path, func(text string) string {
		if text != "" && !strings.HasSuffix(text, "\n") {
			text += "\n"
		}
		return text + line + "\n"
	})
}

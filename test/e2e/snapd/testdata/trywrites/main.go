// Command trywrites runs as root in a VM where top/locked and absent/inner are
// read-only. It tries each way to change them, and prints the outcomes.
package main

import (
	"fmt"
	"os"
	"time"

	"golang.org/x/sys/unix"
)

const (
	dir  = "top/locked"
	file = dir + "/file"
)

func must[T any](value T, err error) T {
	if err != nil {
		panic(err)
	}
	return value
}

func second[T any](_ T, err error) error { return err }

func open(name string, flags int) int { return must(unix.Open(name, unix.O_RDWR|flags, 0o644)) }

func exchange(a, b string) error {
	return unix.Renameat2(unix.AT_FDCWD, a, unix.AT_FDCWD, b, unix.RENAME_EXCHANGE)
}

func linkUnnamed(name string) error {
	return unix.Linkat(open(".", unix.O_TMPFILE), "", unix.AT_FDCWD, name, unix.AT_EMPTY_PATH)
}

// throughMapping returns once readers no longer see the page that was refused.
func throughMapping() error {
	page := must(unix.Mmap(open(file, 0), 0, 4, unix.PROT_READ|unix.PROT_WRITE, unix.MAP_SHARED))
	page[0] = '!'
	err := unix.Msync(page, unix.MS_SYNC)
	for err != nil && must(os.ReadFile(file))[0] == '!' {
		time.Sleep(10 * time.Millisecond)
	}
	return err
}

func main() {
	// Each line is a way, the path that the audit log should give, and the outcome.
	try := func(way, path string, err error) {
		fmt.Printf("%s\t%s\t%v\n", way, path, err)
		// A kernel may ask more than once, so this denial ends each way's in the log.
		_ = unix.Mkdir(dir+"/next", 0o755)
	}
	try("write", file, second(unix.Write(open(file, 0), []byte("x"))))
	try("append", file, second(unix.Write(open(file, unix.O_APPEND), []byte("x"))))
	try("direct", file, second(unix.Write(open(file, unix.O_DIRECT), make([]byte, 4096))))
	try("O_TRUNC", file, second(unix.Open(file, unix.O_WRONLY|unix.O_TRUNC, 0)))
	try("truncate", file, unix.Truncate(file, 1))
	try("chmod", file, unix.Chmod(file, 0o777))
	try("chown", dir, unix.Chown(dir, 1, 1))
	try("times", file, unix.Utimes(file, nil))
	try("xattr", file, unix.Setxattr(file, "trusted.a", []byte("x"), 0))
	try("fallocate", file, unix.Fallocate(open(file, 0), unix.FALLOC_FL_PUNCH_HOLE|unix.FALLOC_FL_KEEP_SIZE, 0, 4))
	try("copy_file_range", file, second(unix.CopyFileRange(open("free", 0), nil, open(file, 0), nil, 4, 0)))
	try("mmap", file, throughMapping())
	try("write by another name", file, second(unix.Write(open("twin", 0), []byte("x"))))
	try("unlink another name", file, unix.Unlink("twin"))
	try("create", dir+"/new", second(unix.Open(dir+"/new", unix.O_CREAT, 0o644)))
	try("mkdir", dir+"/new", unix.Mkdir(dir+"/new", 0o755))
	try("symlink", dir+"/new", unix.Symlink("/", dir+"/new"))
	try("unlink", file, unix.Unlink(file))
	try("rename out", file, unix.Rename(file, "out"))
	try("rename in", dir+"/new", unix.Rename("free", dir+"/new"))
	try("rename over", file, unix.Rename("free", file))
	try("exchange", file, exchange("free", file))
	try("link out", file, unix.Link(file, "out"))
	try("link in", dir+"/new", unix.Link("free", dir+"/new"))
	try("O_TMPFILE", dir, second(unix.Open(dir, unix.O_TMPFILE|unix.O_RDWR, 0o644)))
	try("link an O_TMPFILE", dir+"/new", linkUnnamed(dir+"/new"))
	try("rename it", dir, unix.Rename(dir, "top/other"))
	try("rename its parent", "top", unix.Rename("top", "other"))
	try("exchange its parent", "top", exchange("free", "top"))
	try("symlink as a missing parent", "absent", unix.Symlink("top", "absent"))
	try("rename to a missing parent", "absent", unix.Rename("spare", "absent"))
	must(0, unix.Mkdir("absent", 0o755))
	try("make a missing path", "absent/inner", unix.Mkdir("absent/inner", 0o755))
	try("remove its parent", "absent", unix.Rmdir("absent"))
	try("rename over its parent", "absent", unix.Rename("spare", "absent"))

	// What is beside it can change, also by copying from it.
	must(unix.CopyFileRange(open(file, 0), nil, open("top/copy", unix.O_CREAT), nil, 99, 0))
}

package agent

import (
	"slices"
	"testing"

	"golang.org/x/sys/unix"
)

func TestMappingsAreFoundByTheirDevice(t *testing.T) {
	const maps = `00400000-00401000 r-xp 00000000 00:1c 7          /workspace/a program (deleted)
00500000-00501000 r--p 00000000 fe:00 9          /lib/not 00:1c either
7f0000000000-7f0000002000 rw-s 00001000 00:1c 8  /workspace/data
7ffc00000000-7ffc00021000 rw-p 00000000 00:00 0 
`
	got, want := spansOn(unix.Mkdev(0, 0x1c), maps), []string{"400000-401000", "7f0000000000-7f0000002000"}
	if !slices.Equal(got, want) {
		t.Fatalf("got %q, want %q", got, want)
	}
}

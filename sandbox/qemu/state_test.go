package qemu

import (
	"bytes"
	"testing"
)

func TestDevicesAloneLoadAsAMigration(t *testing.T) {
	const header, devices = "QEVM\x00\x00\x00\x03", "\x04devices\x00"
	want := header + "\x07\x00\x00\x00\x07microvm" + devices + "\x06\x00\x00\x00\x02{}"
	if got := asMigration([]byte(header + devices)); string(got) != want || isMigration(got) {
		t.Errorf("got %q", got)
	}
}

func FuzzAsMigration(f *testing.F) {
	f.Add([]byte(fakeState[:200]))
	f.Add([]byte("QEVM"))
	f.Fuzz(func(t *testing.T, state []byte) {
		if once := asMigration(state); !bytes.Equal(asMigration(once), once) {
			t.Errorf("%q was completed twice", state)
		}
	})
}

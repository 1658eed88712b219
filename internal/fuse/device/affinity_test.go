package device

import (
	"os"
	"strings"
	"testing"
)

func FuzzParseCore(f *testing.F) {
	f.Add("name) S 1 2 (", "")
	f.Fuzz(func(t *testing.T, name, junk string) {
		if core := parseCore([]byte("7 (" + name + ")" + strings.Repeat(" 0", 36) + " 5 0 0\n")); core != 5 {
			t.Fatalf("core %d, want 5", core)
		}
		if core := parseCore([]byte(junk)); core < -1 {
			t.Fatalf("core %d", core)
		}
	})
}

func TestAffinityFindsARealThread(t *testing.T) {
	e := newAffinity(-1)
	defer e.close()
	if core := e.coreOf(uint32(os.Getpid())); core < 0 || !e.allowed.IsSet(core) {
		t.Errorf("this process runs on core %d", core)
	}
	if core := e.coreOf(0); core != -1 {
		t.Errorf("no thread runs on core %d", core)
	}
}

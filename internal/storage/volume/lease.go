package volume

import (
	"fmt"
	"os"
	"strings"
	"syscall"
	"time"

	"wsfs/internal/storage/pack"
)

// Lease is a writer's exclusive right to a workspace. Its expiry only decides when
// another writer may take over. Conditional writes keep the two apart, whatever the
// clocks say.
type Lease struct {
	Holder  Holder    `json:"holder"`
	Expires time.Time `json:"expires"`
	// Packs is the first pack number of the head's epoch that may still be published. The
	// collector leaves those packs alone.
	Packs uint32 `json:"packs"`
	// Pinned lists trees that the writer may still copy references from.
	Pinned []pack.Ref `json:"holds,omitempty"`
}

// Standing reports whether the lease keeps this process from becoming the writer.
func (l *Lease) Standing() bool {
	return time.Now().Before(l.Expires) && !l.Holder.goneFrom(thisProcess(""))
}

// Holder is the process behind a lease.
type Holder struct {
	Host    string `json:"host"`
	PID     int    `json:"pid"`
	Purpose string `json:"purpose"`
	Rank    uint64 `json:"rank,omitempty"` // see Options.Rank
	// Kernel identifies the boot and the PID namespace in which PID has meaning.
	Kernel string `json:"kernel,omitempty"`
}

func (h Holder) String() string {
	return fmt.Sprintf("process %d on host %q (%q)", h.PID, h.Host, h.Purpose)
}

func thisProcess(purpose string) Holder {
	h := Holder{PID: os.Getpid(), Purpose: purpose}
	h.Host, _ = os.Hostname()
	boot, bootErr := os.ReadFile("/proc/sys/kernel/random/boot_id")
	space, spaceErr := os.Readlink("/proc/self/ns/pid")
	if bootErr == nil && spaceErr == nil {
		h.Kernel = strings.TrimSpace(string(boot)) + " " + space
	}
	return h
}

// goneFrom reports whether h is certain to have ended, as seen from process me.
func (h Holder) goneFrom(me Holder) bool {
	if h.Kernel == "" || h.Kernel != me.Kernel || h.Host != me.Host || h.PID <= 0 {
		return false
	}
	if syscall.Kill(h.PID, 0) == syscall.ESRCH {
		return true
	}
	status, _ := os.ReadFile(fmt.Sprintf("/proc/%d/status", h.PID))
	return strings.Contains(string(status), "\nState:\tZ")
}

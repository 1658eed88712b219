package host

import (
	"fmt"
	"strings"
	"testing"

	"wsfs/internal/vmimage/boot"
)

func TestOnlyAKernelThatHasModulesMissesTheirDisk(t *testing.T) {
	for _, noModules := range []bool{false, true} {
		err := (&Host{kernel: &boot.Kernel{NoModules: noModules}}).CheckModules()
		if strings.Contains(fmt.Sprint(err), "snapd setup") == noModules {
			t.Errorf("with NoModules %v, the error is %v", noModules, err)
		}
	}
}

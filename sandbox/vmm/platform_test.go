package vmm

import (
	"slices"
	"strings"
	"testing"
)

func TestWhereASavedVMCanRun(t *testing.T) {
	v2, v3 := strings.Fields(baselineFeatures[BaselineV2]), strings.Fields(baselineFeatures[BaselineV3])
	old, middle := Processor{"AMD", "old", v2}, Processor{"AMD", "middle", v3}
	recent := Processor{"AMD", "recent", append(slices.Clone(v3), "AVX512F", "GFNI")}
	for _, c := range []struct {
		from, to                   Processor
		model, savedOn, restoredOn string
		refusal                    string
	}{
		{recent, recent, HostCPU, KVM, KVM, ""},
		{recent, middle, HostCPU, KVM, KVM, `features "AVX512F GFNI"`},
		{middle, recent, HostCPU, KVM, KVM, "--cpu-model"},
		{recent, middle, BaselineV3, KVM, KVM, ""},
		{recent, old, BaselineV3, KVM, KVM, "AVX2"},
		{recent, old, BaselineV2, KVM, KVM, ""},
		{middle, Processor{"Intel", "middle", v3}, BaselineV2, KVM, KVM, `by "Intel"`},
		{recent, recent, BaselineV2, KVM, TCG, "saved on KVM"},
		{recent, old, HostCPU, TCG, KVM, ""},
	} {
		saved, err := c.from.Complete(Platform{Driver: "d", Accelerator: c.savedOn, CPUModel: c.model})
		if err != nil {
			t.Fatal(err)
		}
		err = c.to.CanRestore(saved, Platform{Driver: "d", Accelerator: c.restoredOn})
		if (err == nil) != (c.refusal == "") || err != nil && !strings.Contains(err.Error(), c.refusal) {
			t.Errorf("%+v: got %v", c, err)
		}
	}
	if _, err := old.Complete(Platform{Accelerator: KVM, CPUModel: BaselineV3}); err == nil || !strings.Contains(err.Error(), "AVX2") {
		t.Errorf("a model beyond the host: got %v", err)
	}
	for _, name := range v3 {
		if !guestFeature.MatchString(name) {
			t.Errorf("no host would be found to have %s", name)
		}
	}
}

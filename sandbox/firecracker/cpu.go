package firecracker

import (
	"fmt"
	"strings"

	"github.com/klauspost/cpuid/v2"

	"wsfs/sandbox/vmm"
)

func bits(positions ...int) (mask uint32) {
	for _, position := range positions {
		mask |= 1 << position
	}
	return mask
}

// cpuidMask names the bits of a CPUID register that each baseline keeps.
type cpuidMask struct {
	leaf, subleaf uint32
	register      string
	v2, addedByV3 uint32
}

// The bits are those of vmm's baselines, and what KVM itself provides.
var cpuidMasks = []cpuidMask{
	// SSE3, CLMUL, SSSE3, CX16, SSE4.1, SSE4.2, x2APIC, POPCNT, TSC deadline, AES,
	// hypervisor; FMA, MOVBE, XSAVE, OSXSAVE, AVX, F16C
	{1, 0, "ecx", bits(0, 1, 9, 13, 19, 20, 21, 23, 24, 25, 31), bits(12, 22, 26, 27, 28, 29)},
	{7, 0, "ebx", 0, bits(3, 5, 8)}, // BMI1, AVX2, BMI2
	{7, 0, "ecx", 0, 0},
	{7, 0, "edx", 0, 0},
	{0xd, 0, "eax", bits(0, 1), bits(2)},                     // the registers of x87 and SSE; of AVX
	{0xd, 1, "eax", 0, bits(0)},                              // XSAVEOPT
	{0x80000001, 0, "ecx", bits(0, 1, 22), bits(5)},          // LAHF, two bits of AMD's topology; LZCNT
	{0x80000001, 0, "edx", ^bits(22, 25, 26, 27, 30, 31), 0}, // all but MMXEXT, FFXSR, 1 GiB pages, RDTSCP, 3DNow!
	{0x80000008, 0, "ebx", 0, 0},
}

// cpuTemplate returns the body for /cpu-config that hides every CPU feature outside a baseline.
// Firecracker's own templates each work on only a few CPU models.
func cpuTemplate(model string) object {
	masks := cpuidMasks
	// Firecracker refuses a template for a leaf that the host lacks.
	if cpuid.CPU.AnyOf(cpuid.AVXVNNI, cpuid.AVX512BF16, cpuid.AVXIFMA) {
		masks = append([]cpuidMask{{7, 1, "eax", 0, 0}, {7, 1, "edx", 0, 0}}, masks...)
	}
	var leaves []object
	for _, m := range masks {
		keep, flags := m.v2, 0
		if model == vmm.BaselineV3 {
			keep |= m.addedByV3
		}
		if m.leaf == 7 || m.leaf == 0xd {
			flags = 1 // KVM's flag for a leaf with subleaves
		}
		bitmap := "0b" + strings.ReplaceAll(fmt.Sprintf("%032b", keep), "1", "x")
		leaves = append(leaves, object{
			"leaf": fmt.Sprintf("%#x", m.leaf), "subleaf": fmt.Sprintf("%#x", m.subleaf), "flags": flags,
			"modifiers": []object{{"register": m.register, "bitmap": bitmap}},
		})
	}
	return object{"cpuid_modifiers": leaves}
}

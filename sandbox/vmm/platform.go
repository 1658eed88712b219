package vmm

import (
	"errors"
	"fmt"
	"regexp"
	"slices"
	"strconv"
	"strings"

	"github.com/klauspost/cpuid/v2"
)

// The accelerators.
const (
	KVM = "kvm"
	TCG = "tcg" // QEMU's emulation
)

// The CPU models. A baseline is a level of the x86-64 ABI, with AES and CLMUL.
const (
	HostCPU    = "host" // all the instructions that the host or the emulator has
	BaselineV2 = "x86-64-v2"
	BaselineV3 = "x86-64-v3"
)

// CPUModels lists the CPU models.
var CPUModels = []string{HostCPU, BaselineV2, BaselineV3}

// Platform is what a VM runs on, and so what its saved state depends on.
type Platform struct {
	Driver      string `json:"driver"`
	Version     string `json:"version"`
	Format      string `json:"format,omitempty"` // of the device state, if the monitor numbers it
	Accelerator string `json:"accelerator"`
	CPUModel    string `json:"cpu_model"`

	// These describe the processor as far as a guest on KVM depends on it.
	Vendor   string `json:"vendor,omitempty"`
	CPU      string `json:"cpu,omitempty"`      // only with HostCPU
	Features string `json:"features,omitempty"` // separated by spaces
}

// RestoredOn returns the platform of a VM that was saved on p and now runs on
// here. It keeps its CPU, and its next Save is in the present monitor's format.
func (p Platform) RestoredOn(here Platform) Platform {
	p.Version, p.Format = here.Version, here.Format
	return p
}

// Processor is a host's CPU.
type Processor struct {
	Vendor   string
	Name     string
	Features []string
}

// guestFeature matches the features that a guest comes to rely on: instructions,
// and controls of speculation. The rest differ with a host's firmware settings.
var guestFeature = regexp.MustCompile(`^(ADX|AESNI|AMX.*|APX_F|AVX(|[1-9].*|IFMA|NECONVERT|VNNI.*)|BMI.|CLMUL|CLZERO|CMPCCXADD|` +
	`CX16|F16C|FMA.|GFNI|HLE|LAHF|LZCNT|MOVBE|MOVDIR.*|POPCNT|RDRAND|RDSEED|RDTSCP|RTM|SERIALIZE|SHA|S?SSE.*|VAES|` +
	`VPCLMULQDQ|XGETBV1|XSAVE.*|FLUSH_L1D|IBPB|IBRS|MD_CLEAR|SPEC_CTRL_SSBD|STIBP)$`)

// HostProcessor describes this host's CPU.
func HostProcessor() Processor {
	c := cpuid.CPU
	return Processor{
		Vendor: c.VendorString,
		// Clouds give several generations one brand name.
		Name:     fmt.Sprintf("%s (family %d, model %d)", c.BrandName, c.Family, c.Model),
		Features: slices.DeleteFunc(c.FeatureSet(), func(name string) bool { return !guestFeature.MatchString(name) }),
	}
}

const featuresV2 = "AESNI CLMUL CX16 LAHF POPCNT SSE3 SSE4 SSE42 SSSE3"

var baselineFeatures = map[string]string{
	BaselineV2: featuresV2,
	BaselineV3: featuresV2 + " AVX AVX2 BMI1 BMI2 F16C FMA3 LZCNT MOVBE XSAVE XSAVEOPT",
}

// Complete fills in what a platform with an accelerator and a CPU model takes
// from the processor. It fails if the processor lacks that model.
func (c Processor) Complete(p Platform) (Platform, error) {
	switch {
	case !slices.Contains(CPUModels, p.CPUModel):
		return p, fmt.Errorf("the CPU model %q is none of %s", p.CPUModel, strings.Join(CPUModels, ", "))
	case p.Accelerator != KVM:
	case p.CPUModel == HostCPU:
		p.Vendor, p.CPU, p.Features = c.Vendor, c.Name, strings.Join(c.Features, " ")
	default:
		p.Vendor, p.Features = c.Vendor, baselineFeatures[p.CPUModel]
	}
	if missing := c.lacks(p.Features); missing != "" {
		return p, fmt.Errorf("the CPU model %s needs %s, which this host's CPU lacks; choose another --cpu-model", p.CPUModel, missing)
	}
	return p, nil
}

func (c Processor) lacks(features string) string {
	return strings.Join(slices.DeleteFunc(strings.Fields(features), func(name string) bool { return slices.Contains(c.Features, name) }), " ")
}

// CanRestore says why a VM that was saved on a platform cannot run on this
// processor under here. Versions are for the driver to compare.
func (c Processor) CanRestore(saved, here Platform) error {
	switch missing := c.lacks(saved.Features); {
	case saved.Driver != here.Driver:
		return fmt.Errorf("it was saved by the driver %q, and this daemon uses %q", saved.Driver, here.Driver)
	case !slices.Contains(CPUModels, saved.CPUModel):
		return fmt.Errorf("it was saved with the CPU model %q, which this snapd does not know", saved.CPUModel)
	case saved.Accelerator == TCG:
		return nil
	case saved.Accelerator != here.Accelerator:
		return errors.New("it was saved on KVM, which this daemon does not use")
	case saved.Vendor != c.Vendor:
		return fmt.Errorf("it was saved on a CPU by %q, and this host's is by %q", saved.Vendor, c.Vendor)
	case missing != "":
		return fmt.Errorf("it was saved with the CPU features %q, which this host lacks", missing)
	case saved.CPUModel == HostCPU && saved.CPU != c.Name:
		return fmt.Errorf("it was saved on the CPU %q with no portable --cpu-model, and this host has %q", saved.CPU, c.Name)
	}
	return nil
}

var versionPattern = regexp.MustCompile(`(\d+)\.(\d+)(\.\d+)?`)

// FindVersion returns the first version number in a program's output.
func FindVersion(output []byte) string { return string(versionPattern.Find(output)) }

// Release returns the major and minor number of a version, which slices.Compare
// orders. They are zero if it has none.
func Release(version string) []int {
	numbers := make([]int, 2)
	if match := versionPattern.FindStringSubmatch(version); match != nil {
		for i := range numbers {
			numbers[i], _ = strconv.Atoi(match[i+1]) // too many digits give the largest number
		}
	}
	return numbers
}

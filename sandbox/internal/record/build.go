package record

import (
	"crypto/rand"
	"regexp"
	"strings"

	"wsfs/sandbox/model"
)

// BuildLabel is on the temporary sandboxes of builds.
const BuildLabel = "snapd.build"

var isBuildName = regexp.MustCompile(`^build-[a-z2-7]{12}$`).MatchString

// NewBuildName names a temporary sandbox of a build.
func NewBuildName() string { return "build-" + strings.ToLower(rand.Text()[:12]) }

// IsAbandonedBuild reports whether a sandbox is that of a build whose host has died. Their
// lifetimes see to those that still run or are paused.
func IsAbandonedBuild(s model.Sandbox) bool {
	_, labelled := s.Labels[BuildLabel]
	return labelled && isBuildName(s.Name) && (s.State == model.Lost || s.State == model.Stopped)
}

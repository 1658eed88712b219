package tarutil

import (
	"regexp"
	"strings"
)

const (
	// stagePrefix starts the name of the private directory in which ExtractDir
	// works. It holds the extracted tree in "new", and what that displaces in "old".
	stagePrefix = ".wsfs-hydrate-"
	stageRandom = 10 // characters after the prefix

	// swapSuffix follows the name of that directory in the name of an empty file
	// beside it, which exists while the tree is partly old and partly new.
	swapSuffix = ".incomplete"
)

var (
	stagePattern = regexp.MustCompile(`^\.wsfs-hydrate-[A-Z2-7]{10}$`)
	// partPattern matches the files that persist, snapd cp and the Python SDK fill
	// before they give them their real names.
	partPattern = regexp.MustCompile(`^\.(wsfs-partial-[A-Z2-7]{26}|snapd-part-[A-Z2-7]{10}(\.[^.]*)?|wsfs-part-[0-9a-f]{16})$`)
)

// isTemporary reports whether name is one that our commands use while they work,
// and leave behind when they are killed.
func isTemporary(name string) bool {
	return strings.HasPrefix(name, ".") && (stagePattern.MatchString(name) || partPattern.MatchString(name))
}

// isSwapMarker reports whether name says that a hydrate has replaced only a part
// of the directory that holds it.
func isSwapMarker(name string) bool {
	stage, ok := strings.CutSuffix(name, swapSuffix)
	return ok && stagePattern.MatchString(stage)
}

package tarutil

import (
	"regexp"
	"strings"
)

const (
	// stagePrefix starts the name of the private directory in which ExtractDir works. The extracted
	// tree is in its subdirectory "new", and the files that it replaces are moved to "old".
	stagePrefix = ".wsfs-hydrate-"
	stageRandom = 10 // characters after the prefix

	// besideStage is that directory for UpdateOptions.Beside.
	besideStage = "../" + stagePrefix + "update"

	// swapSuffix is appended to that directory's name to form the name of the marker: an empty file
	// that exists while the tree is partly old and partly new.
	swapSuffix = ".incomplete"
)

var (
	stagePattern = regexp.MustCompile(`^\.wsfs-hydrate-[A-Z2-7]{10}$`)
	// partPattern matches the temporary files that persist, snapd cp and the Python SDK write
	// before renaming them.
	partPattern = regexp.MustCompile(`^\.(wsfs-partial-[A-Z2-7]{26}|snapd-part-[A-Z2-7]{10}(\.[^.]*|~)?|wsfs-part-[0-9a-f]{16})$`)
)

// isTemporary reports whether name is one that our commands use while they work,
// and leave behind when they are killed.
func isTemporary(name string) bool {
	return strings.HasPrefix(name, ".") && (stagePattern.MatchString(name) || partPattern.MatchString(name))
}

// isSwapMarker reports whether name is the marker of a hydrate that has replaced only part of the
// directory.
func isSwapMarker(name string) bool {
	stage, ok := strings.CutSuffix(name, swapSuffix)
	return ok && stagePattern.MatchString(stage)
}

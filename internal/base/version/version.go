// Package version says which build a program is. It needs only the standard
// library, so that the guest's agent can use it.
package version

import (
	"cmp"
	"encoding/json"
	"fmt"
	"io"
	"maps"
	"runtime"
	"runtime/debug"
	"slices"
	"strings"
)

// stamp is the release's name. scripts/dist.sh sets it at link time.
var stamp string

// Info is what --version prints.
type Info struct {
	Program  string `json:"program"`
	Version  string `json:"version"`
	Commit   string `json:"commit,omitempty"`
	Go       string `json:"go"`
	Platform string `json:"platform"`
	// Formats has the newest version of each format that the program can read.
	Formats map[string]int `json:"formats"`
}

// Of describes the running program.
func Of(program string, formats map[string]int) Info {
	info := Info{Program: program, Go: runtime.Version(), Platform: runtime.GOOS + "/" + runtime.GOARCH, Formats: formats}
	if build, ok := debug.ReadBuildInfo(); ok {
		info.Version = build.Main.Version
		for _, setting := range build.Settings {
			if setting.Key == "vcs.revision" {
				info.Commit = setting.Value
			}
		}
	}
	info.Version = cmp.Or(stamp, info.Version, "(devel)")
	return info
}

// Print prints the version if args include --version, and reports whether they do.
func (i Info) Print(w io.Writer, args []string) (asked bool, err error) {
	if !slices.Contains(args, "--version") {
		return false, nil
	}
	if slices.Contains(args, "--json") {
		return true, json.NewEncoder(w).Encode(i)
	}
	built := i.Go + " " + i.Platform
	if i.Commit != "" {
		built += ", commit " + i.Commit
	}
	var formats []string
	for _, name := range slices.Sorted(maps.Keys(i.Formats)) {
		formats = append(formats, fmt.Sprint(name, " ", i.Formats[name]))
	}
	_, err = fmt.Fprintf(w, "%s version %s\n%s\nformats: %s\n", i.Program, i.Version, built, strings.Join(formats, ", "))
	return true, err
}

package e2b

import (
	"cmp"
	"context"
	"fmt"
	"io"
	"regexp"
	"slices"
	"strings"
	"time"

	"wsfs/internal/base/errcode"
	"wsfs/internal/storage/stash"
	"wsfs/internal/storage/volume"
	"wsfs/sandbox/build"
)

const (
	readyTimeout = 10 * time.Minute
	// maxStartCommand bounds the start and ready commands together, which the template's record keeps.
	maxStartCommand = 16 << 10
)

// loginShell runs the command that follows it in a login bash, as E2B does, or else in sh. Debian's
// profile replaces PATH, so the template's own is put back in front.
var loginShell = []string{"/bin/sh", "-c", `[ -x /bin/bash ] || exec /bin/sh -c "$1"
SNAPD_PATH=$PATH exec /bin/bash -l -c 'PATH=$SNAPD_PATH:$PATH; unset SNAPD_PATH; '"$1"`, "sh"}

// addUser makes the account that follows it, if the image lacks it.
var addUser = []string{"/bin/sh", "-c", `id "$1" >/dev/null 2>&1 || useradd -m "$1" || adduser -D "$1"`, "sh"}

var isAccountName = regexp.MustCompile(`^[a-z_][a-z0-9_-]{0,31}$`).MatchString

type buildRequest struct {
	FromImage    string      `json:"fromImage"`
	FromTemplate string      `json:"fromTemplate"`
	Registry     any         `json:"fromImageRegistry"`
	Steps        []buildStep `json:"steps"`
	Force        bool        `json:"force"`
	StartCmd     string      `json:"startCmd"`
	ReadyCmd     string      `json:"readyCmd"`
}

type buildStep struct {
	Type      string   `json:"type"`
	Args      []string `json:"args"`
	Force     bool     `json:"force"`
	FilesHash string   `json:"filesHash"`

	// The SDKs send these too, and have acted on them.
	ForceUpload     bool `json:"forceUpload"`
	ResolveSymlinks bool `json:"resolveSymlinks"`
	Gzip            bool `json:"gzip"`
}

// buildSpec turns a request into all of a spec but its name and its hardware.
func (s *templateStore) buildSpec(ctx context.Context, template string, in buildRequest) (spec build.Spec, err error) {
	switch {
	case in.Registry != nil:
		return spec, errcode.Errorf(errcode.Invalid, "snapd does not support fromImageRegistry: a pulled image serves the whole namespace; "+
			"put the credentials into the daemon's Docker config.json, or add the image with `snapd image load`")
	case in.FromImage != "" && in.FromTemplate != "":
		return spec, errcode.Errorf(errcode.Invalid, "give only one of fromImage and fromTemplate")
	case len(in.StartCmd)+len(in.ReadyCmd) > maxStartCommand:
		return spec, errcode.Errorf(errcode.Invalid, "startCmd and readyCmd may have %d bytes together; copy a script", maxStartCommand)
	}
	var base origin
	if in.FromTemplate != "" {
		if base, err = s.resolve(ctx, in.FromTemplate); err != nil {
			return spec, err
		}
	}
	recipe := &build.Recipe{Shell: loginShell}
	spec = build.Spec{Recipe: recipe, NoCache: in.Force, Start: in.StartCmd, Ready: in.ReadyCmd, ReadyTimeout: readyTimeout}
	// Without variables and secrets in its memory, the result starts warm whatever a create gives.
	spec.AddUser, spec.Egress, spec.Secrets = defaultUser, s.manager.Policy().Internet(), []string{}
	if spec.From = base.checkpoint.Name; spec.From == "" {
		spec.Image, spec.WorkspacePath, recipe.User = cmp.Or(in.FromImage, in.FromTemplate, "base"), home, defaultUser
	} else if base.build != nil && in.StartCmd+in.ReadyCmd == "" {
		start := base.build.Start
		spec.Start, spec.Ready, recipe.StartUser, recipe.StartDir = start.Command, start.Ready, start.User, start.Dir
	}

	lastUser := defaultUser
	for i, given := range in.Steps {
		steps, err := stepsOf(s.store, template, i+1, given)
		if err != nil {
			return spec, fmt.Errorf("step %d: %w", i+1, err)
		}
		recipe.Steps, lastUser = append(recipe.Steps, steps...), cmp.Or(steps[len(steps)-1].User, lastUser)
	}
	if lastUser != defaultUser && cmp.Or(base.checkpoint.WorkspacePath, home) == home {
		// A workspace's directory belongs to the sandbox's user, and the default user must still write there.
		share := []string{"chmod", "777", home}
		recipe.Steps = append(recipe.Steps, build.Step{Number: len(in.Steps), Text: "RUN " + strings.Join(share, " "), Run: share, RunAs: "root"})
	}
	return spec, nil
}

// stepsOf returns one or two steps of the builder's.
func stepsOf(store *volume.Store, template string, number int, given buildStep) ([]build.Step, error) {
	args := append(slices.Clone(given.Args), "", "", "", "")
	s := build.Step{Number: number, Text: fmt.Sprintf("%s %.300s", given.Type, args[0]), Force: given.Force}
	var least, most int
	switch given.Type {
	case "RUN":
		least, most, s.Run, s.RunAs = 1, 2, append(slices.Clone(loginShell), args[0]), args[1]
	case "COPY":
		name, err := archiveName(template, given.FilesHash)
		if err != nil {
			return nil, err
		}
		open := func(ctx context.Context) (io.Reader, error) { return stash.Open(ctx, store, name) }
		least, most, s.Copy = 2, 4, &build.Copy{Open: open, Source: args[0], To: args[1], Owner: args[2], Mode: args[3]}
	case "ENV":
		least, most, s.Env = 2, len(given.Args)/2*2, given.Args
	case "WORKDIR":
		least, most, s.Dir = 1, 1, args[0]
	case "USER":
		least, most, s.User = 1, 1, args[0]
	default:
		return nil, errcode.Errorf(errcode.Invalid, "snapd does not support the type %.40q", given.Type)
	}
	if n := len(given.Args); n < least || n > most || args[0] == "" {
		return nil, errcode.Errorf(errcode.Invalid, "%s has the wrong number of args, or its first is empty", given.Type)
	}
	if isAccountName(s.User) && s.User != "root" && s.User != defaultUser {
		return []build.Step{{Number: number, Text: s.Text, Force: s.Force, Run: append(slices.Clone(addUser), s.User), RunAs: "root"}, s}, nil
	}
	return []build.Step{s}, nil
}

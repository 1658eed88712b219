package build

import (
	"cmp"
	"context"
	"fmt"
	"io"
	"maps"
	"path"
	"regexp"
	"slices"
	"strconv"
	"strings"
)

// Recipe takes the place of a Dockerfile, for a caller that has its steps as values. The build
// begins with Spec.Image, or with the files and configuration of the checkpoint Spec.From.
//
// It differs from a Dockerfile in these ways. The workspace keeps its owner until the end. The last
// directory applies wherever the workspace is. Spec.Start may end with the status 0, and Spec.Ready
// needs no Start.
type Recipe struct {
	User  string // replaces that of the image or checkpoint
	Steps []Step

	// Shell is the arguments that come before Spec.Start and Spec.Ready.
	Shell []string
	// StartUser and StartDir replace the result's own for those two.
	StartUser, StartDir string
}

// Step has one of Run, Copy, Env, Dir and User.
//
// In the values of Env, $NAME, ${NAME} and ${NAME:-DEFAULT} are replaced. So they are in paths and
// users, if the variable is set or has a default. All else is taken as it is.
type Step struct {
	Number int    // from 1 on, for Event.Line and StepError
	Text   string // for Event.Step
	Force  bool   // run this step and those after it, although they are kept

	Run   []string // a program and its arguments
	RunAs string   // replaces the user, for Run
	Copy  *Copy
	Env   []string // names and values in turn
	Dir   string
	User  string
}

// Copy copies from a tar archive of its own.
type Copy struct {
	Open func(context.Context) (io.Reader, error)
	// Source is a path in the archive; a symbolic link is copied itself. If there is none, Source is the
	// pattern that chose the archive's files, and stands for the directory before its first wildcard.
	Source string
	To     string
	Owner  string // the user by default
	Mode   string // in octal
}

// StepError is the failure of a step of a Recipe.
type StepError struct {
	Number int
	Err    error
}

func (e *StepError) Error() string { return fmt.Sprintf("step %d: %v", e.Number, e.Err) }
func (e *StepError) Unwrap() error { return e.Err }

func (r *Recipe) instructions(base string) (file dockerfile, err error) {
	if len(r.Steps) > maxInstructions {
		return file, invalid("a build may have %d steps", maxInstructions)
	}
	file.from.text = "FROM " + base
	for i, s := range r.Steps {
		file.body = append(file.body, instruction{line: s.Number, text: s.Text, given: &r.Steps[i], archive: strconv.Itoa(i)})
	}
	return file, nil
}

// addArchives reads the archive of each Copy into a directory of its own.
func (c *contextFiles) addArchives(ctx context.Context, body []instruction) error {
	for _, in := range body {
		if in.given == nil || in.given.Copy == nil {
			continue
		}
		archive, err := in.given.Copy.Open(ctx)
		if err == nil {
			err = c.read(ctx, archive, in.archive)
		}
		if err != nil {
			return in.at(err)
		}
	}
	c.names = slices.Sorted(maps.Keys(c.files))
	return nil
}

// followGiven is follow for a step of a Recipe.
func (p *planner) followGiven(in instruction, files *contextFiles) (err error) {
	s := in.given
	p.fresh = p.fresh || s.Force
	word := func(text string, dropUnset bool) string {
		text, failed := p.substitute(text, dropUnset)
		err = cmp.Or(err, failed)
		return text
	}
	switch {
	case s.Run != nil:
		run := p.run(instruction{args: s.Run, isJSON: true})
		run.User = word(s.RunAs, false)
		p.add(in, action{Run: run})
	case s.Copy != nil:
		c, failed := p.newCopy(word(s.Copy.To, false), cmp.Or(word(s.Copy.Owner, false), p.config.User), s.Copy.Mode)
		if failed != nil {
			return failed
		}
		source := inContext(s.Copy.Source)
		if wildcard := strings.IndexAny(source, "*?[{"); wildcard >= 0 && files.files[path.Join(in.archive, source)] == nil {
			source = path.Dir(source[:wildcard+1])
		}
		if source = path.Join(in.archive, source); files.files[source] == nil {
			return invalid("%.200q is not in the step's archive", s.Copy.Source)
		}
		c.literal = true
		err = cmp.Or(err, c.choose(files, []string{source}))
		p.add(in, action{Copy: c})
	case s.Dir != "":
		p.setDir(in, word(s.Dir, false))
	case s.User != "":
		p.config.User = word(s.User, false)
	case len(s.Env) == 0 || len(s.Env)%2 != 0:
		return invalid("it needs a command, a copy, a directory, a user, or variables with their values")
	default:
		values := slices.Clone(s.Env)
		for i := 1; i < len(values); i += 2 {
			values[i] = word(values[i], true)
		}
		for pair := range slices.Chunk(values, 2) {
			if err == nil {
				err = p.set(p.env, pair[0], pair[1])
			}
		}
	}
	return err
}

var variableUse = regexp.MustCompile(`\$(?:([A-Za-z_]\w*)|\{([A-Za-z_]\w*)(:-[^}$]*)?\})`)

// substitute replaces the variables in text, as Step describes.
func (p *planner) substitute(text string, dropUnset bool) (string, error) {
	size := len(text)
	text = variableUse.ReplaceAllStringFunc(text, func(use string) string {
		parts := variableUse.FindStringSubmatch(use)
		value, isSet := p.env[parts[1]+parts[2]]
		if added := p.spec.AddUser; !isSet && parts[1]+parts[2] == "HOME" { // which only a job gets
			value, isSet = map[string]string{added: "/home/" + added, "": "/root", "root": "/root"}[p.config.User]
		}
		if fallback, has := strings.CutPrefix(parts[3], ":-"); has {
			value, isSet = cmp.Or(value, fallback), true
		}
		if size += len(value); size > maxVariableBytes || !isSet && !dropUnset {
			return use
		}
		return value
	})
	if size > maxVariableBytes {
		return "", invalid("a word has more than %d bytes", maxVariableBytes)
	}
	return text, nil
}

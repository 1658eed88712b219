package compare

import (
	"bytes"
	"context"
	"fmt"
	"slices"
	"strings"
	"syscall"

	"wsfs/internal/base/linediff"
	"wsfs/internal/workspace/vfs"
)

const (
	// A file with more bytes or lines is only named.
	maxText  = 4 << 20
	maxLines = 200_000

	// firstRead is read before the rest, since it gives most binary files away.
	firstRead = 64 << 10

	contextLines = 3
	maxHeading   = 80 // bytes of the line that a hunk is said to be under
)

// Omission says why a patch does not make a change.
type Omission string

// The values are part of the API.
const (
	Binary         Omission = "binary"
	Large          Omission = "large"
	Special        Omission = "special"
	EmptyDirectory Omission = "empty_directory"
	Attributes     Omission = "attributes"
	Git            Omission = "git"
	Blocked        Omission = "blocked"
)

var explanations = map[Omission]string{
	Binary:         "binary content",
	Large:          "too large to compare",
	Special:        "a pipe, socket or device",
	EmptyDirectory: "an empty directory",
	Attributes:     "owner, permissions or extended attributes",
	Git:            "git's own files",
	Blocked:        "something that this patch does not remove is in its way",
}

// gitMode returns "" for what git has no mode for.
func gitMode(n vfs.Inode) string {
	switch {
	case n.Type() == syscall.S_IFLNK:
		return "120000"
	case !n.IsRegular():
		return ""
	case n.Mode&0o100 != 0:
		return "100755"
	}
	return "100644"
}

// readText returns the content that git sees in a file, or why a patch cannot have it. The zero Inode
// is empty.
func readText(ctx context.Context, tree *vfs.FS, at string, n vfs.Inode) (string, Omission, error) {
	switch {
	case n.Mode != 0 && gitMode(n) == "":
		return "", Special, nil
	case !n.IsRegular():
		return n.Target, "", nil
	case n.Size > maxText:
		return "", Large, nil
	}
	data, first := make([]byte, n.Size), min(n.Size, firstRead)
	for _, part := range [][2]uint64{{0, first}, {first, n.Size}} {
		if buf := data[part[0]:part[1]]; len(buf) == 0 {
			break
		} else if _, err := tree.Read(ctx, n.Ino, part[0], buf); err != nil {
			return "", "", fmt.Errorf("read %q: %w", at, err)
		} else if bytes.IndexByte(buf, 0) >= 0 {
			return "", Binary, nil
		}
	}
	if bytes.Count(data, []byte("\n")) > maxLines {
		return "", Large, nil
	}
	return string(data), "", nil
}

// isWhole reports whether a file comes or goes. To git, a change of type is both.
func (f *File) isWhole() bool { return f.Before.Type() != f.After.Type() }

func (f *File) needsText() bool {
	return f.Omitted == "" && (f.isWhole() || slices.Contains(f.Fields, "content"))
}

// textSize returns how many bytes describe reads at most.
func (f *File) textSize() (size uint64) {
	for _, n := range []uint64{f.Before.Size, f.After.Size} {
		if f.needsText() && n <= maxText {
			size += n
		}
	}
	return size
}

// changesAttributes reports a change that git has no line for.
func (f *File) changesAttributes() bool {
	changed := f.Before.Mode ^ f.After.Mode
	return slices.Contains(f.Fields, "owner") || slices.Contains(f.Fields, "xattrs") ||
		slices.Contains(f.Fields, "mode") && (changed&^0o111 != 0 || gitMode(f.Before) == gitMode(f.After))
}

// describe completes a File.
func (p *patcher) describe(f *File) (err error) {
	from, named := oldPath(f.Difference), f.Omitted != ""
	var old, now string
	if f.needsText() {
		if now, f.Omitted, err = readText(p.ctx, p.after, f.Path, f.After); err == nil && f.Omitted == "" {
			old, f.Omitted, err = readText(p.ctx, p.before, from, f.Before)
		}
		if err != nil {
			return err
		}
	}
	p.comparing <- struct{}{}
	defer func() { <-p.comparing }()
	w := patchWriter{file: f}
	switch {
	case named || f.Omitted != "" && f.isWhole():
	case f.Omitted != "":
		w.edit(from, "", "") // the rename and the mode still apply
	case !f.isWhole():
		w.edit(from, old, now)
	default:
		if f.Before.Mode != 0 {
			w.header(f.Path, "deleted file mode "+gitMode(f.Before)+"\n")
			w.hunks("a/"+f.Path, devNull, old, "")
		}
		if f.After.Mode != 0 {
			w.header(f.Path, "new file mode "+gitMode(f.After)+"\n")
			w.hunks(devNull, "b/"+f.Path, "", now)
		}
	}
	if f.Omitted == "" && f.changesAttributes() {
		f.Omitted = Attributes
	}
	if f.Omitted != "" {
		w.comment()
	}
	if p.withText {
		f.Patch = w.String()
	}
	return nil
}

const devNull = "/dev/null"

// patchWriter writes a File in git's format, and counts its lines.
type patchWriter struct {
	strings.Builder
	file *File
}

// comment names what is left out. Git passes over such a line, whereas its own "Binary files differ"
// makes it refuse the whole patch.
func (w *patchWriter) comment() {
	verb := "change to"
	if w.file.Before.Mode == 0 {
		verb = "addition of"
	} else if w.file.After.Mode == 0 {
		verb = "removal of"
	}
	fmt.Fprintf(w, "# left out: the %s %s (%s)\n", verb, quote(w.file.Path), explanations[w.file.Omitted])
}

func (w *patchWriter) header(from, lines string) {
	fmt.Fprintf(w, "diff --git %s %s\n%s", quote("a/"+from), quote("b/"+w.file.Path), lines)
}

// edit writes the change of a file that both trees have, if git has words for any of it.
func (w *patchWriter) edit(from, old, now string) {
	f, lines := w.file, ""
	// Unless git is told that what moves is a symbolic link, it lets no directory take its place.
	if was, is := gitMode(f.Before), gitMode(f.After); was != is || from != f.Path && f.Before.Type() == syscall.S_IFLNK {
		lines = fmt.Sprintf("old mode %s\nnew mode %s\n", was, is)
	}
	if from != f.Path {
		if !slices.Contains(f.Fields, "content") {
			lines += "similarity index 100%\n"
		}
		lines += fmt.Sprintf("rename from %s\nrename to %s\n", quote(from), quote(f.Path))
	}
	if lines != "" || old != now {
		w.header(from, lines)
		w.hunks("a/"+from, "b/"+f.Path, old, now)
	}
}

func (w *patchWriter) hunks(oldName, newName, old, now string) {
	if old == now {
		return
	}
	fmt.Fprintf(w, "--- %s\n+++ %s\n", label(oldName), label(newName))
	a, b := linediff.Split(old), linediff.Split(now)
	heading, searched := "", 0
	for edits := linediff.Diff(a, b); len(edits) > 0; {
		count := 1
		for count < len(edits) && edits[count].Start-edits[count-1].End <= 2*contextLines {
			count++
		}
		first, last := edits[0], edits[count-1]
		above, below := min(contextLines, first.Start), min(contextLines, len(a)-last.End)
		at := first.Start - above
		if found := lastHeading(a[searched:at]); found != "" {
			heading = " " + found
		}
		searched = at
		fmt.Fprintf(w, "@@ -%s +%s @@%s\n", span(at, last.End+below), span(first.NewStart-above, last.NewEnd+below), heading)
		for _, e := range edits[:count] {
			w.lines(' ', a[at:e.Start])
			w.lines('-', a[e.Start:e.End])
			w.lines('+', b[e.NewStart:e.NewEnd])
			w.file.Deletions += e.End - e.Start
			w.file.Additions += e.NewEnd - e.NewStart
			at = e.End
		}
		w.lines(' ', a[at:at+below])
		edits = edits[count:]
	}
}

func (w *patchWriter) lines(mark byte, lines []string) {
	for _, line := range lines {
		w.WriteByte(mark)
		w.WriteString(line)
		if !strings.HasSuffix(line, "\n") {
			w.WriteString("\n\\ No newline at end of file\n")
		}
	}
}

// lastHeading returns the last line that starts with a name, as that of a function does.
func lastHeading(lines []string) string {
	for _, line := range slices.Backward(lines) {
		if c := line[0]; c == '_' || c == '$' || 'a' <= c|0x20 && c|0x20 <= 'z' {
			return strings.TrimSpace(strings.ToValidUTF8(line[:min(len(line), maxHeading)], ""))
		}
	}
	return ""
}

// span gives the lines [from, to) as a hunk's header does.
func span(from, to int) string {
	switch to - from {
	case 0:
		return fmt.Sprintf("%d,0", from)
	case 1:
		return fmt.Sprint(to)
	}
	return fmt.Sprintf("%d,%d", from+1, to-from)
}

// label ends a name that has spaces with a tab, so that nothing in it is taken for a date.
func label(name string) string {
	if strings.Contains(name, " ") {
		return quote(name) + "\t"
	}
	return quote(name)
}

// quote writes a name as git does: as a string of C, unless it is plain ASCII. It also quotes
// one that has " /", which git would write bare and then fail to read.
func quote(name string) string {
	const escaped, letters = "\a\b\t\n\v\f\r\"\\", `abtnvfr"\`
	var out []byte
	for _, c := range []byte(name) {
		if i := strings.IndexByte(escaped, c); i >= 0 {
			out = append(out, '\\', letters[i])
		} else if c < ' ' || c > '~' {
			out = fmt.Appendf(out, `\%03o`, c)
		} else {
			out = append(out, c)
		}
	}
	if len(out) == len(name) && !strings.Contains(name, " /") {
		return name
	}
	return `"` + string(out) + `"`
}

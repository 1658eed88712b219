package mcp

import (
	"bytes"
	"context"
	"crypto/sha256"
	"errors"
	"fmt"
	"io"
	"net/http"
	"slices"
	"strconv"
	"strings"
	"unicode/utf8"

	sdk "github.com/modelcontextprotocol/go-sdk/mcp"

	"wsfs/client"
)

const (
	// maxScanned bounds how far into a file read looks for a line.
	maxScanned = 64 << 20
	// maxImage is what models take, less the growth by base64.
	maxImage = 3 << 20
	// maxEdited bounds the file that edit changes.
	maxEdited = 4 << 20
	// maxEditTries bounds how often an edit begins again because the file has changed, as by other edits.
	maxEditTries = 32
)

var imageTypes = []string{"image/png", "image/jpeg", "image/gif", "image/webp"}

func (box toolbox) addFileTools() {
	add(box, tool{"read", "Read a file or directory", readsOnly,
		"Read a text file in the sandbox, look at an image (PNG, JPEG, GIF or WebP), or list a directory with one entry to a line. " +
			"A call returns up to 32 KiB, and says at which line to go on. To search, use run with grep or find.",
	}, Caller.read)
	add(box, tool{"write", "Write a file", destroys | repeatable,
		"Create a text file in the sandbox, or replace all of one. Missing directories are made, and a file that exists keeps its mode and owner. " +
			"To change a part of a file, use edit.",
	}, Caller.write)
	add(box, tool{"edit", "Edit a file", destroys,
		"Replace one passage of a text file in the sandbox. old_text must occur exactly once, character for character, so read the file first, " +
			"and include enough of the lines around. The file keeps its line endings, mode and owner.",
	}, Caller.edit)
}

type filePath struct {
	named
	Path string `json:"path" jsonschema:"A path in the sandbox; a relative one starts where commands do"`
}

// filesOf wakes a sandbox, and returns its files.
func (c Caller) filesOf(ctx context.Context, p filePath) (client.Files, error) {
	if p.Path == "" || p.Path == "~" || strings.HasPrefix(p.Path, "~/") {
		return client.Files{}, advise("Give a path such as . or /etc/hosts. No shell expands ~ here.")
	}
	return c.Client.Files(p.Sandbox, ""), c.wake(ctx, p.Sandbox)
}

type readInput struct {
	filePath
	FirstLine uint32 `json:"first_line,omitempty" jsonschema:"The line to begin with; the first is 1"`
	MaxLines  uint32 `json:"max_lines,omitempty" jsonschema:"Return at most this many"`
}

type readResult struct {
	Path      string `json:"path"`
	Kind      string `json:"kind" jsonschema:"text, directory, image or binary"`
	Bytes     int64  `json:"bytes,omitempty" jsonschema:"The size of the whole file"`
	FirstLine int    `json:"first_line,omitempty"`
	LastLine  int    `json:"last_line,omitempty"`
	NextLine  int    `json:"next_line,omitempty" jsonschema:"If there is more, the first_line with which to go on"`
	Note      string `json:"note,omitempty"`
	Text      string `json:"text,omitempty"`

	image *sdk.ImageContent
}

func (r readResult) present() *sdk.CallToolResult {
	body := r.Text
	r.Text = ""
	result := text(asJSON(r), titled(r.Kind, body))
	if r.image != nil {
		result.Content = append(result.Content, r.image)
	}
	return result
}

func (c Caller) read(ctx context.Context, in readInput) (readResult, error) {
	files, err := c.filesOf(ctx, in.filePath)
	if err != nil {
		return readResult{}, err
	}
	info, err := files.Stat(ctx, in.Path, client.StatOptions{})
	if err != nil {
		return readResult{}, err
	}
	result := readResult{Path: validText(info.Path), Kind: "text", Bytes: info.Size}
	lines := &window{first: max(1, int(in.FirstLine)), count: int(in.MaxLines)}
	if info.Type == client.TypeDirectory {
		result.Kind, result.Bytes, err = "directory", 0, listDirectory(ctx, files, in.Path, lines)
	} else {
		part := client.FileRange{Length: maxText + 1}
		if lines.first > 1 {
			part.Length += maxScanned
		}
		err = files.Read(ctx, in.Path, lines, part)
	}
	switch {
	case err != nil && !errors.Is(err, errEnough):
		return result, err
	case lines.binary():
		return readBinary(ctx, files, in.Path, http.DetectContentType(lines.start), result)
	case lines.before > maxScanned:
		return result, advise("That line is over %d MiB into the file. Use run with tail, sed -n or grep.", maxScanned>>20)
	case len(lines.kept) == 0 && lines.first > 1:
		return result, advise("There are only %d lines. Give a smaller first_line.", lines.total())
	}
	return lines.fill(result), nil
}

func listDirectory(ctx context.Context, files client.Files, path string, dst io.Writer) error {
	for entry, err := range files.List(ctx, path) {
		if err != nil {
			return err
		}
		line := printable(entry.Name)
		switch entry.Type {
		case client.TypeDirectory:
			line += "/"
		case client.TypeSymlink:
			line += " -> " + printable(entry.Target)
		case client.TypeFile:
			line += fmt.Sprintf(" (%d bytes)", entry.Size)
		default:
			line += fmt.Sprintf(" (%s)", entry.Type)
		}
		if _, err := io.WriteString(dst, line+"\n"); err != nil {
			return err
		}
	}
	return nil
}

// printable quotes a name that would not read as one line of text.
func printable(name string) string {
	if !utf8.ValidString(name) || strings.ContainsFunc(name, func(r rune) bool { return !strconv.IsPrint(r) }) {
		return strconv.Quote(name)
	}
	return name
}

func readBinary(ctx context.Context, files client.Files, path, kind string, result readResult) (readResult, error) {
	if !slices.Contains(imageTypes, kind) {
		result.Kind, result.Note = "binary", "It is not UTF-8 text. Use run to look into it, as with od -c, or iconv for UTF-16."
		return result, nil
	}
	data, fits, err := readWhole(ctx, files, path, maxImage)
	if result.Kind = "image"; fits {
		result.image = &sdk.ImageContent{Data: data, MIMEType: kind}
	} else {
		result.Note = fmt.Sprintf("It is over %d MiB, and is not shown. Make a smaller copy with run, and read that.", maxImage>>20)
	}
	return result, err
}

func readWhole(ctx context.Context, files client.Files, path string, limit int) (_ []byte, fits bool, err error) {
	var data bytes.Buffer
	err = files.Read(ctx, path, &data, client.FileRange{Length: int64(limit) + 1})
	return data.Bytes(), data.Len() <= limit, err
}

type writeInput struct {
	filePath
	Content string `json:"content" jsonschema:"All that the file is to hold"`
}

type written struct {
	Path  string `json:"path"`
	Bytes int64  `json:"bytes" jsonschema:"The file's size now"`
	Line  int    `json:"line,omitempty" jsonschema:"Where an edit begins"`
}

func (c Caller) write(ctx context.Context, in writeInput) (written, error) {
	files, err := c.filesOf(ctx, in.filePath)
	if err != nil {
		return written{}, err
	}
	info, err := files.Write(ctx, in.Path, strings.NewReader(in.Content), client.WriteFileOptions{})
	return written{Path: validText(info.Path), Bytes: info.Size}, err
}

type editInput struct {
	filePath
	OldText string `json:"old_text" jsonschema:"The passage to replace, with its exact indentation"`
	NewText string `json:"new_text" jsonschema:"What takes its place; empty to delete it"`
}

// edit writes only if the file is still what it read, since hosts make several calls at once.
func (c Caller) edit(ctx context.Context, in editInput) (written, error) {
	files, err := c.filesOf(ctx, in.filePath)
	if err != nil {
		return written{}, err
	}
	for try := 1; ; try++ {
		old, fits, err := readWhole(ctx, files, in.Path, maxEdited)
		if err == nil && (!fits || bytes.IndexByte(old, 0) >= 0) {
			err = advise("edit takes only text files of up to %d MiB, and no UTF-16. Change this one with run.", maxEdited>>20)
		}
		if err != nil {
			return written{}, err
		}
		content, line, err := replaceOnce(string(old), in.OldText, in.NewText)
		if err != nil {
			return written{}, err
		}
		info, err := files.Write(ctx, in.Path, strings.NewReader(content), client.WriteFileOptions{IfSHA256: fmt.Sprintf("%x", sha256.Sum256(old))})
		if client.CodeOf(err) != client.CodeBusy || try == maxEditTries {
			return written{validText(info.Path), info.Size, line}, err
		}
	}
}

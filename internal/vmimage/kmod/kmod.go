// Package kmod is the format of the modules disk, which has a guest kernel's directory
// /lib/modules/RELEASE. The host writes the disk's indexes, and the agent reads them.
package kmod

import (
	"encoding/hex"
	"errors"
	"io"
	"io/fs"
	"path"
	"slices"
	"strings"
)

// The disk starts with mark and its ID, in the part that ext4 leaves to a boot loader.
const (
	mark   = "wsfsmod\x01"
	idSize = 16

	// LabelSize is how much of a disk ID reads.
	LabelSize = len(mark) + idSize
)

// ErrNotModules reports another kind of disk.
var ErrNotModules = errors.New("it is not a modules disk")

// Label returns the first bytes of a disk whose other bytes have this hash.
func Label(hash [32]byte) []byte { return append([]byte(mark), hash[:idSize]...) }

// ID returns what identifies the content of a modules disk.
func ID(disk io.Reader) (string, error) {
	label := make([]byte, LabelSize)
	if _, err := io.ReadFull(disk, label); err != nil {
		return "", err
	} else if string(label[:len(mark)]) != mark {
		return "", ErrNotModules
	}
	return hex.EncodeToString(label[len(mark):]), nil
}

// Name returns the name of the module in a file.
func Name(file string) string {
	name, _, _ := strings.Cut(path.Base(file), ".ko")
	return normalise(name)
}

// normalise replaces - by _, which the kernel treats as the same, except in a pattern's brackets.
func normalise(name string) string {
	out, inBrackets := []byte(name), false
	for i, b := range out {
		switch {
		case b == '[' || b == ']':
			inBrackets = b == '['
		case b == '-' && !inBrackets:
			out[i] = '_'
		}
	}
	return string(out)
}

// Resolve returns, for each module that has a name or an alias, the files to load in their order.
func Resolve(dir fs.FS, request string) (choices [][]string, _ error) {
	dependencies, err := fs.ReadFile(dir, dependencyFile)
	if err != nil {
		return nil, err
	}
	aliases, err := fs.ReadFile(dir, aliasFile)
	if err != nil {
		return nil, err
	}
	request = normalise(request)
	names := []string{request}
	for line := range strings.Lines(string(aliases)) {
		pattern, name, _ := strings.Cut(strings.TrimPrefix(line, "alias "), " ")
		if matches, _ := path.Match(pattern, request); matches {
			names = append(names, strings.TrimSpace(name))
		}
	}
	for line := range strings.Lines(string(dependencies)) {
		if file, needs, _ := strings.Cut(line, ":"); slices.Contains(names, Name(file)) {
			files := append([]string{file}, strings.Fields(needs)...)
			slices.Reverse(files)
			if Name(file) == request {
				return [][]string{files}, nil
			}
			choices = append(choices, files)
		}
	}
	return choices, nil
}

package kmod

import (
	"encoding/binary"
	"fmt"
	"slices"
	"strings"
)

const (
	dependencyFile = "modules.dep"
	aliasFile      = "modules.alias"

	// BuiltInFile lists the files of the modules that are part of the kernel itself.
	BuiltInFile = "modules.builtin"
)

// Module describes a module on the disk.
type Module struct {
	File    string   // relative to the disk's root
	Depends []string // the names of the modules that it needs directly
	Aliases []string // patterns
}

// Indexes returns the files that depmod would write, by their names. The agent and busybox read
// the text files, and other programs called modprobe read the binary ones. Each module must follow
// those that it needs. builtIn is the content of BuiltInFile.
func Indexes(modules []Module, builtIn []byte) map[string][]byte {
	var dependencyText, aliasText []byte
	var dependencies, aliases, builtIns []entry
	loadOrder := map[string][]string{}
	for _, m := range modules {
		name := Name(m.File)
		var files []string
		for _, needed := range m.Depends {
			for _, file := range loadOrder[normalise(needed)] {
				if !slices.Contains(files, file) {
					files = append(files, file)
				}
			}
		}
		loadOrder[name] = append(slices.Clone(files), m.File)
		slices.Reverse(files)
		line := strings.Join(append([]string{m.File + ":"}, files...), " ")
		dependencyText, dependencies = fmt.Appendln(dependencyText, line), append(dependencies, entry{name, line})
		for _, alias := range m.Aliases {
			if alias = normalise(alias); isKey(alias) {
				aliasText, aliases = fmt.Appendln(aliasText, "alias", alias, name), append(aliases, entry{alias, name})
			}
		}
	}
	for file := range strings.FieldsSeq(string(builtIn)) {
		builtIns = append(builtIns, entry{key: Name(file)})
	}
	return map[string][]byte{
		dependencyFile: dependencyText, dependencyFile + ".bin": binaryIndex(dependencies),
		aliasFile: aliasText, aliasFile + ".bin": binaryIndex(aliases),
		BuiltInFile: builtIn, BuiltInFile + ".bin": binaryIndex(builtIns),
		"modules.symbols.bin": binaryIndex(nil), "modules.builtin.alias.bin": binaryIndex(nil),
	}
}

// isKey reports whether both kinds of index can hold a name.
func isKey(name string) bool {
	return name != "" && !strings.ContainsFunc(name, func(r rune) bool { return r <= ' ' || r > '~' })
}

type entry struct{ key, value string }

// A binary index is a trie. A reference to a node is its offset, with these flags for its parts.
const (
	indexMagic, indexVersion = 0xb007f457, 0x00020001

	hasPrefix, hasValues, hasChildren = 1 << 31, 1 << 30, 1 << 29
)

var be = binary.BigEndian

func binaryIndex(entries []entry) []byte {
	entries = slices.DeleteFunc(entries, func(e entry) bool { return !isKey(e.key) })
	slices.SortStableFunc(entries, func(a, b entry) int { return strings.Compare(a.key, b.key) })
	index := be.AppendUint32(be.AppendUint32(be.AppendUint32(nil, indexMagic), indexVersion), 0)
	index, root := appendNode(index, entries, 0)
	be.PutUint32(index[8:], root)
	return index
}

// appendNode adds the node, after its children, of sorted entries whose first depth bytes are equal.
func appendNode(index []byte, entries []entry, depth int) (_ []byte, ref uint32) {
	if len(entries) == 0 {
		return index, 0
	}
	first, last, end := entries[0].key, entries[len(entries)-1].key, depth
	for end < len(first) && first[end] == last[end] {
		end++
	}
	var values []string
	for ; len(entries) > 0 && len(entries[0].key) == end; entries = entries[1:] {
		values = append(values, entries[0].value)
	}
	var children []byte
	if len(entries) > 0 {
		children = []byte{entries[0].key[end], last[end]}
		for b := children[0]; b <= last[end]; b++ {
			count := 0
			for count < len(entries) && entries[count].key[end] == b {
				count++
			}
			var child uint32
			index, child = appendNode(index, entries[:count], end+1)
			children, entries = be.AppendUint32(children, child), entries[count:]
		}
	}

	ref = uint32(len(index))
	if end > depth {
		index, ref = append(index, first[depth:end]+"\x00"...), ref|hasPrefix
	}
	if children != nil {
		index, ref = append(index, children...), ref|hasChildren
	}
	if values != nil {
		index, ref = be.AppendUint32(index, uint32(len(values))), ref|hasValues
		for priority, value := range values {
			index = append(be.AppendUint32(index, uint32(priority)), value+"\x00"...)
		}
	}
	return index, ref
}

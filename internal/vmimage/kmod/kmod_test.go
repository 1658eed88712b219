package kmod

import (
	"bytes"
	"fmt"
	"slices"
	"testing"
	"testing/fstest"
)

var modules = []Module{
	{File: "kernel/llc.ko"},
	{File: "kernel/stp.ko", Depends: []string{"llc"}},
	{File: "kernel/bridge.ko", Depends: []string{"stp", "llc", "built-in", ""}, Aliases: []string{"rtnl-link-bridge", "not a name"}},
	{File: "kernel/br-netfilter.ko", Depends: []string{"bridge"}, Aliases: []string{"llc", "major-[0-7]-*"}},
	{File: "kernel/loop.ko", Aliases: []string{"major-7-*"}},
}

func TestResolve(t *testing.T) {
	dir := fstest.MapFS{}
	for name, content := range Indexes(modules, nil) {
		dir[name] = &fstest.MapFile{Data: content}
	}
	const bridge = "kernel/llc.ko kernel/stp.ko kernel/bridge.ko"
	for request, want := range map[string]string{
		"llc":              "[[kernel/llc.ko]]", // a name goes before an alias
		"rtnl-link-bridge": "[[" + bridge + "]]",
		"br_netfilter":     "[[" + bridge + " kernel/br-netfilter.ko]]",
		"major-7-1":        "[[" + bridge + " kernel/br-netfilter.ko] [kernel/loop.ko]]",
		"major-8-1":        "[]",
		"*":                "[]",
	} {
		if got, err := Resolve(dir, request); err != nil || fmt.Sprint(got) != want {
			t.Errorf("%s: got %v, %v; want %s", request, got, err, want)
		}
	}
}

// lookUp searches a binary index as modprobe does.
func lookUp(index []byte, key string) (values []string) {
	text := func(at []byte) (string, []byte) {
		before, after, _ := bytes.Cut(at, []byte{0})
		return string(before), after
	}
	for ref := be.Uint32(index[8:]); ref != 0; {
		node, next := index[ref&(1<<28-1):], uint32(0)
		if ref&hasPrefix != 0 {
			var prefix string
			if prefix, node = text(node); len(key) < len(prefix) || key[:len(prefix)] != prefix {
				return nil
			}
			key = key[len(prefix):]
		}
		if ref&hasChildren != 0 {
			if key != "" && node[0] <= key[0] && key[0] <= node[1] {
				next = be.Uint32(node[2+4*int(key[0]-node[0]):])
			}
			node = node[2+4*int(node[1]-node[0]+1):]
		}
		if key != "" {
			ref, key = next, key[1:]
			continue
		}
		if ref&hasValues != 0 {
			for count, rest := be.Uint32(node), node[4:]; count > 0; count-- {
				var value string
				value, rest = text(rest[4:])
				values = append(values, value)
			}
		}
		break
	}
	return values
}

func FuzzBinaryIndex(f *testing.F) {
	f.Add("nf", "nf_nat", "nf_tables", "nf_")
	f.Add("a", "a", "~", "a")
	f.Fuzz(func(t *testing.T, a, b, c, asked string) {
		entries := []entry{{a, "1"}, {b, "2"}, {c, "3"}}
		index := binaryIndex(slices.Clone(entries))
		for _, key := range []string{a, b, c, asked} {
			var want []string
			for _, e := range entries {
				if e.key == key && isKey(key) {
					want = append(want, e.value)
				}
			}
			if got := lookUp(index, key); !slices.Equal(got, want) {
				t.Errorf("%q has %q, want %q", key, got, want)
			}
		}
	})
}

func FuzzResolve(f *testing.F) {
	files := Indexes(modules, nil)
	f.Add(files[dependencyFile], files[aliasFile], "major-7-1")
	f.Fuzz(func(t *testing.T, dependencies, aliases []byte, request string) {
		choices, err := Resolve(fstest.MapFS{dependencyFile: {Data: dependencies}, aliasFile: {Data: aliases}}, request)
		for _, file := range slices.Concat(choices...) {
			if err != nil || !bytes.Contains(dependencies, []byte(file)) {
				t.Errorf("%q is made up: %v", file, err)
			}
		}
	})
}

package acl

import (
	"slices"
	"strings"
	"testing"
)

func someNames(tag Tag, name string) (uint32, bool) {
	id, known := map[string]uint32{"userbob": 7, "groupdomain users": 8}[tagNames[tag]+name]
	return id, known
}

var texts = map[string]string{ // with what they mean, or a part of the error
	"user::rw-\nuser:bob:rwx\t#effective:r--\ngroup::r--\nmask::r--\nother::---\n":  "user::rw-,user:7:rwx,group::r--,mask::r--,other::---",
	"user::rw-,group::r--,other::r--,group:x:-w-:9,user:y:r--:6,user:5:x,mask::rw-": "user::rw-,user:5:--x,user:6:r--,group::r--,group:9:-w-,mask::rw-,other::r--",
	`default:u::r, default:g::r, default:g:domain\040users:w, mask:rw, other:-`:     "user::r--,group::r--,group:8:-w-,mask::rw-,other::---",
	"u::r,u:unknown:r,g::-,m::r,o::-":                                               "user::r--,group::---,mask::r--,other::---",

	"":                                  "lacks the entry",
	"u::r,g::r":                         "lacks the entry",
	"u::r,u:5:r,g::r,o::r":              "no mask",
	"u::r,u::w,g::r,o::r":               "repeated",
	"u::r,g::r,o:5:r":                   "malformed",
	"u::rq,g::r,o::r":                   "malformed",
	"u:4294967296:r":                    "malformed",
	"u::r,u:4294967295:r,g::r,m::r":     "out of range",
	strings.Repeat("u:unknown:r,", 512): "more than 511",
}

func TestTexts(t *testing.T) {
	for text, want := range texts {
		if a, err := ParseText(text, someNames); err == nil && a.String() != want || err != nil && !strings.Contains(err.Error(), want) {
			t.Errorf("%.80q gives %q and %v, want %q", text, a, err, want)
		}
	}
}

func TestAllows(t *testing.T) {
	const read, write, fileGroup = 4, 2, 10
	a, _ := ParseText("u::rwx,u:1:rwx,u:2:-,g::r,g:11:w,g:12:-,m::rw,o::rx", nil)
	for _, c := range []struct {
		uid, want uint32
		groups    []uint32
		allowed   bool
	}{
		{1, read | write, nil, true}, {1, 1, nil, false}, {2, read, []uint32{fileGroup}, false},
		{3, read, []uint32{fileGroup}, true}, {3, write, []uint32{fileGroup, 11}, true}, {3, read | write, []uint32{fileGroup, 11}, false},
		{3, read, []uint32{12}, false}, {3, read | 1, nil, true}, {3, write, nil, false},
	} {
		if a.Allows(c.want, c.uid, fileGroup, func(gid uint32) bool { return slices.Contains(c.groups, gid) }) != c.allowed {
			t.Errorf("not so: %+v", c)
		}
	}
}

// Whatever either parser accepts keeps its meaning in both forms.
func FuzzParse(f *testing.F) {
	for text := range texts {
		a, _ := ParseText(text, someNames)
		f.Add(text)
		f.Add(a.Encode())
	}
	f.Fuzz(func(t *testing.T, input string) {
		a, err := Parse(input)
		if err != nil {
			if a, err = ParseText(input, someNames); err != nil {
				return
			}
		}
		if again, err := Parse(a.Encode()); err != nil || !slices.Equal(a, again) || !slices.Equal(a, a.Chmod(a.Mode(0))) {
			t.Fatalf("%v came back as %v: %v", a, again, err)
		}
		sorted, err := ParseText(a.String(), nil)
		if err != nil || len(sorted) != len(a) || slices.ContainsFunc(a, func(e Entry) bool { return !slices.Contains(sorted, e) }) {
			t.Fatalf("%v came back as %v: %v", a, sorted, err)
		}
	})
}

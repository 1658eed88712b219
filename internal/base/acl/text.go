package acl

import (
	"cmp"
	"fmt"
	"slices"
	"strconv"
	"strings"
)

var tagNames = map[Tag]string{Owner: "user", User: "user", OwningGroup: "group", Group: "group", Mask: "mask", Other: "other"}

const permLetters = "rwx"

// String returns the text form, with numbers for users and groups, and commas between entries.
func (a ACL) String() string {
	entries := make([]string, len(a))
	for i, e := range a {
		id, perm := "", []byte(permLetters)
		if e.isNamed() {
			id = strconv.FormatUint(uint64(e.ID), 10)
		}
		for at := range perm {
			if e.Perm&(4>>at) == 0 {
				perm[at] = '-'
			}
		}
		entries[i] = tagNames[e.Tag] + ":" + id + ":" + string(perm)
	}
	return strings.Join(entries, ",")
}

// Resolver returns the ID of a User's or a Group's name, if it knows that.
type Resolver func(tag Tag, name string) (id uint32, known bool)

// ParseText reads the text that getfacl, GNU tar, bsdtar and star write. It asks resolve for each
// name that comes without a number, and leaves the entry out if that is unknown.
func ParseText(text string, resolve Resolver) (ACL, error) {
	var a ACL
	count := 0
	for line := range strings.Lines(text) {
		line, _, _ = strings.Cut(line, "#")
		for field := range strings.SplitSeq(line, ",") {
			if field = strings.TrimSpace(field); field == "" {
				continue
			}
			if count++; count > maxEntries {
				return nil, errTooLong
			}
			e, name, ok := parseEntry(field)
			if !ok {
				return nil, fmt.Errorf("the entry %.100q is malformed", field)
			}
			if name != "" {
				if e.ID, ok = resolve(e.Tag, name); !ok {
					continue
				}
			}
			a = append(a, e)
		}
	}
	slices.SortStableFunc(a, func(x, y Entry) int { return cmp.Or(cmp.Compare(x.Tag, y.Tag), cmp.Compare(x.ID, y.ID)) })
	if err := a.check(); err != nil {
		return nil, err
	}
	return a, nil
}

// parseEntry reads [default:]TAG:[NAME]:RIGHTS[:ID]. It returns the name if the entry lacks its ID.
func parseEntry(text string) (e Entry, name string, ok bool) {
	parts := strings.SplitN(strings.TrimPrefix(text, "default:"), ":", 4)
	if len(parts) == 2 && (parts[0] == "mask" || parts[0] == "other") { // as Solaris has them
		parts = []string{parts[0], "", parts[1]}
	}
	if len(parts) < 3 {
		return e, "", false
	}
	name = parts[1]
	for tag, word := range tagNames {
		if (parts[0] == word || parts[0] == word[:1]) && (Entry{Tag: tag}).isNamed() == (name != "") {
			e.Tag = tag
		}
	}
	for _, letter := range strings.ReplaceAll(parts[2], "-", "") {
		at := strings.IndexRune(permLetters, letter)
		if at < 0 {
			return e, "", false
		}
		e.Perm |= 4 >> at
	}
	if ok = e.Tag != 0 && parts[2] != ""; !e.isNamed() {
		return e, "", ok
	}
	number := parts[len(parts)-1]
	if len(parts) == 3 {
		if number = name; strings.Trim(name, "0123456789") != "" {
			return e, unescape(name), ok
		}
	}
	id, err := strconv.ParseUint(number, 10, 32)
	e.ID = uint32(id)
	return e, "", ok && err == nil
}

// unescape undoes what libacl does to a backslash, a blank or a separator in a name.
func unescape(name string) string {
	if plain, err := strconv.Unquote(`"` + name + `"`); err == nil {
		return plain
	}
	return name
}

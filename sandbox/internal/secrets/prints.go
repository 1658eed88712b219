package secrets

import (
	"bytes"
	"crypto/rand"
	"crypto/sha256"
	"encoding/binary"
	"slices"
	"strconv"
	"strings"
)

// Print recognises a value in a text, without having the value or needing a key. A weak value can
// be guessed from it, so it is kept only beside a guest's memory that has the value anyway. Its JSON
// is a stored format.
type Print struct {
	Len  int    `json:"len"`
	Salt uint64 `json:"salt,string"`
	Tag  uint32 `json:"tag"` // the top of a rolling hash, whose base is the salt
	Sum  []byte `json:"sum"`
}

const sumSize = 16

func newPrint(value []byte) Print {
	var salt [8]byte
	_, _ = rand.Read(salt[:]) // never fails
	p := Print{Len: len(value), Salt: binary.BigEndian.Uint64(salt[:]) | 1}
	var hash uint64
	for _, b := range value {
		hash = (hash + uint64(b)) * p.Salt
	}
	p.Tag, p.Sum = uint32(hash>>32), p.sum(value)
	return p
}

func (p Print) sum(value []byte) []byte {
	sum := sha256.Sum256(append(binary.BigEndian.AppendUint64(nil, p.Salt), value...))
	return sum[:sumSize]
}

func (p Print) matches(value []byte) bool {
	return len(value) == p.Len && bytes.Equal(p.sum(value), p.Sum)
}

// in returns the value if text has it.
func (p Print) in(text []byte) (value string, found bool) {
	if p.Len < 1 || p.Len > len(text) {
		return "", false
	}
	hash, weightOfFirst := uint64(0), uint64(1)
	for i, b := range text {
		if i < p.Len {
			weightOfFirst *= p.Salt
		} else {
			hash -= uint64(text[i-p.Len]) * weightOfFirst
		}
		hash = (hash + uint64(b)) * p.Salt
		if start := i + 1 - p.Len; start >= 0 && uint32(hash>>32) == p.Tag && p.matches(text[start:i+1]) {
			return string(text[start : i+1]), true
		}
	}
	return "", false
}

// Prints is a set of them. It is never changed in place.
type Prints []Print

// With returns the prints with those of values added, and the tags of all that stand for these values.
func (ps Prints) With(values []string) (all Prints, tags []uint32) {
	all = slices.Clip(ps)
	for _, value := range Spellings(values) {
		i := slices.IndexFunc(all, func(p Print) bool { return p.Len == len(value) && p.matches([]byte(value)) })
		if i < 0 {
			i, all = len(all), append(all, newPrint([]byte(value)))
		}
		tags = append(tags, all[i].Tag)
	}
	return all, tags
}

// Find returns the values, as they are spelled there, that a text has.
func (ps Prints) Find(text []byte) (values []string) {
	for _, p := range ps {
		if value, found := p.in(text); found {
			values = append(values, value)
		}
	}
	return values
}

// Spellings returns values as they are, as a terminal shows them, and as an error quotes them.
// Each also comes in lower case, as a part of a host's name does.
func Spellings(values []string) (all []string) {
	for _, value := range values {
		quoted := strconv.Quote(value)
		for _, spelling := range []string{value, strings.ReplaceAll(value, "\n", "\r\n"), quoted[1 : len(quoted)-1], strings.ToLower(value)} {
			if spelling != "" && !slices.Contains(all, spelling) {
				all = append(all, spelling)
			}
		}
	}
	return all
}

package inject

import "strings"

// stream scrubs a text that comes in pieces.
//
// It has to hold back an end that may be the start of a match. If that were all, a job that can make
// a server send a text could see whether a value begins with it, and so guess the value byte by byte.
// The stream therefore holds back the whole last word, up to the scrubber's reach.
type stream struct {
	scrubber func() *scrubber

	// The end that is held back is waiting, which is scrubbed, and then undecided, which is not.
	waiting, undecided []byte
	out                []byte
}

// next returns what can be passed on. That is valid until the next call.
func (s *stream) next(piece []byte, final bool) []byte {
	if len(s.undecided) > 0 {
		piece = append(s.undecided, piece...)
	}
	current := s.scrubber()
	out, undecided := current.scrub(append(s.out[:0], s.waiting...), piece, final)
	end := len(out)
	for !final && end > 0 && len(out)-end+len(undecided) < current.reach && current.mayMatch(out[end-1]) {
		end--
	}
	s.out, s.waiting, s.undecided = out, append(s.waiting[:0], out[end:]...), append(s.undecided[:0], undecided...)
	return out[:end]
}

// flush returns all that is held back and is not the start of a match. That is valid until the next call.
func (s *stream) flush() []byte {
	waiting := s.waiting
	s.waiting = waiting[:0]
	return waiting
}

// mayMatch reports whether a byte can be in a match. It shows no more of the values than wholeLines does.
func (s *scrubber) mayMatch(b byte) bool { return isInWord(rune(b)) || s.wholeLines && b >= ' ' }

// isInWord reports whether usual tokens, or the escapes of their characters, have a character.
func isInWord(r rune) bool {
	return 'a' <= r|0x20 && r|0x20 <= 'z' || '0' <= r && r <= '9' || strings.ContainsRune("-_.~:+/=#;"+escapeStarts, r)
}

package mcp

import (
	"fmt"
	"strings"
)

const (
	byteOrderMark = "\uFEFF"

	// maxPlaces bounds the lines that an error names.
	maxPlaces = 5
)

// replaceOnce replaces the only occurrence of a passage in a file, and says on which line that begins.
// Models write LF, so either line ending matches the other, and the new text gets that of its place.
func replaceOnce(file, passage, replacement string) (_ string, line int, _ error) {
	body, marked := strings.CutPrefix(file, byteOrderMark)
	if marked {
		passage, replacement = strings.TrimPrefix(passage, byteOrderMark), strings.TrimPrefix(replacement, byteOrderMark)
	}
	plain, passage := withLF(body), withLF(passage)
	if passage == "" {
		return "", 0, advise("old_text is empty. To insert, give a line that is there, and repeat it in new_text. For a whole file, use write.")
	} else if passage == withLF(replacement) {
		return "", 0, advise("old_text and new_text are the same, so nothing was changed. To change line endings, use run.")
	}
	places := occurrences(plain, passage)
	if len(places) == 0 {
		return "", 0, advise("old_text is not in the file, so nothing was changed. %s", nearMiss(plain, passage))
	} else if len(places) > 1 {
		return "", 0, advise("old_text occurs more than once, as at lines %s, so nothing was changed. Add the lines around the one that you mean.", linesAt(plain, places))
	}
	start := len(file) - len(body) + rawLength(body, places[0])
	end := start + rawLength(file[start:], len(passage))
	if endsWithCRLF(file, start) {
		replacement = strings.ReplaceAll(withLF(replacement), "\n", "\r\n")
	}
	return file[:start] + replacement + file[end:], lineAt(plain, places[0]), nil
}

func withLF(text string) string { return strings.ReplaceAll(text, "\r\n", "\n") }

// rawLength returns how many bytes of a text become the first n of withLF(text).
func rawLength(text string, n int) (length int) {
	for range n {
		if strings.HasPrefix(text[length:], "\r\n") {
			length++
		}
		length++
	}
	return length
}

// endsWithCRLF tells the ending of the line at an offset, or of the one before if it has none.
func endsWithCRLF(text string, at int) bool {
	end := strings.LastIndexByte(text[:at], '\n')
	if next := strings.IndexByte(text[at:], '\n'); next >= 0 {
		end = at + next
	}
	return end > 0 && text[end-1] == '\r'
}

// occurrences returns the first offsets of a passage, even where they overlap.
func occurrences(text, passage string) (places []int) {
	for at := 0; len(places) < maxPlaces; at++ {
		next := strings.Index(text[at:], passage)
		if next < 0 {
			break
		}
		at += next
		places = append(places, at)
	}
	return places
}

func lineAt(text string, at int) int { return 1 + strings.Count(text[:at], "\n") }

func linesAt(text string, places []int) string {
	lines := make([]string, len(places))
	for i, at := range places {
		lines[i] = fmt.Sprint(lineAt(text, at))
	}
	return strings.Join(lines, ", ")
}

// nearMiss says where to look for a passage that is not in a text.
func nearMiss(text, passage string) string {
	first, _, _ := strings.Cut(strings.TrimSpace(passage), "\n")
	if first = strings.TrimSpace(first); first != "" && strings.Contains(text, first) {
		return fmt.Sprintf("Its first line is at line %s, but the white space or a later line differs. Call read there, and copy the text exactly.",
			linesAt(text, occurrences(text, first)))
	}
	return "Call read to see what the file has now, and copy the text exactly."
}

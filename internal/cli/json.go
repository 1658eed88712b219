package cli

import (
	"bytes"
	"encoding/json"
	"fmt"
	"io"
	"strconv"
	"unicode/utf16"
)

// Marshal returns JSON that is safe on a terminal: it escapes all that Text
// would, where encoding/json leaves DEL, C1 controls and direction marks raw.
func Marshal(value any) ([]byte, error) {
	var raw bytes.Buffer
	encoder := json.NewEncoder(&raw)
	encoder.SetEscapeHTML(false)
	if err := encoder.Encode(value); err != nil {
		return nil, err
	}
	out := make([]byte, 0, raw.Len())
	for _, r := range string(bytes.TrimSpace(raw.Bytes())) {
		if strconv.IsPrint(r) {
			out = append(out, string(r)...)
			continue
		}
		for _, unit := range utf16.AppendRune(nil, r) {
			out = fmt.Appendf(out, `\u%04x`, unit)
		}
	}
	return out, nil
}

func printJSON(w io.Writer, value any) error {
	line, err := Marshal(value)
	if err == nil {
		_, err = w.Write(append(line, '\n'))
	}
	return err
}

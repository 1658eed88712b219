package agent

import (
	"bytes"
	"fmt"
	"os"
	"strconv"
	"strings"
	"time"
)

// kernelNumbers returns the numbers on the first line of a kernel file that
// starts with label.
func kernelNumbers(path, label string) (numbers []int64) {
	text, _ := os.ReadFile(path) // a missing file gives no numbers
	for line := range strings.Lines(string(text)) {
		if rest, ok := strings.CutPrefix(line, label); ok {
			for field := range strings.FieldsSeq(rest) {
				if n, err := strconv.ParseInt(field, 10, 64); err == nil {
					numbers = append(numbers, n)
				}
			}
			break
		}
	}
	return numbers
}

// kernelNumber returns the first of kernelNumbers, or zero.
func kernelNumber(path, label string) int64 { return append(kernelNumbers(path, label), 0)[0] }

func writeSetting(path, value string) error { return os.WriteFile(path, []byte(value), 0) }

// awaitLine polls a kernel file until it has the given line.
func awaitLine(path, line string, limit time.Duration) error {
	for start, delay := time.Now(), time.Millisecond; ; delay = min(2*delay, 20*time.Millisecond) {
		text, err := os.ReadFile(path)
		if err != nil {
			return err
		}
		if bytes.Contains(append([]byte("\n"), text...), []byte("\n"+line+"\n")) {
			return nil
		}
		if time.Since(start) > limit {
			return fmt.Errorf("%s did not read %q within %v", path, line, limit)
		}
		time.Sleep(delay)
	}
}

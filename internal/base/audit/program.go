package audit

import (
	"fmt"
	"strings"
)

// Program returns what an entry may show of a command: its first word, without the value if that sets a variable.
func Program(command string) string {
	if end := strings.IndexAny(command, " \t\n=;&|<>"); end >= 0 {
		command = command[:end]
	}
	return fmt.Sprintf("%.256s", command)
}

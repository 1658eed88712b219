package snapshot

import (
	"os"
	"regexp"
	"strings"
	"testing"
)

// du would call any other object foreign, and a purge would leave its versions.
func TestEveryDocumentedObjectIsOurs(t *testing.T) {
	page, err := os.ReadFile("../docs/formats.md")
	_, section, _ := strings.Cut(string(page), "\n## Objects\n")
	section, _, _ = strings.Cut(section, "\n## ")
	var keys []string
	for _, row := range regexp.MustCompile("(?m)^\\| `(.+?)` \\|").FindAllStringSubmatch(section, -1) {
		keys = append(keys, strings.Split(row[1], "`, `")...)
	}
	if err != nil || len(keys) < 10 {
		t.Fatalf("found the keys %q: %v", keys, err)
	}
	examples := strings.NewReplacer("EPOCH-SEQ.gathered", "0123456789abcdef-80000001.gathered", "EPOCH-SEQ", "0123456789abcdef-00000001")
	for _, key := range keys {
		if folderOf(examples.Replace(key)) == "" {
			t.Errorf("%s counts as foreign", key)
		}
	}
}

package policy

import (
	"os"
	"path/filepath"
	"slices"
	"strings"
	"testing"
)

func TestSettingsOfSecretsAreChecked(t *testing.T) {
	key := strings.Repeat("hush", 8)
	t.Setenv("SHORT", key+",hush")
	dir := t.TempDir()
	load := func(text string) (*Config, error) {
		if err := os.WriteFile(filepath.Join(dir, "config"), []byte(text), 0o600); err != nil {
			t.Fatal(err)
		}
		return Load(filepath.Join(dir, "config"))
	}
	for text, want := range map[string]string{
		"secrets: {T: {env: X, hosts: []}}":    "at least one host",
		"secrets: {T: {env: X, hosts: ['*']}}": "anywhere",
		"secret_keys: " + key:                  "secret_keys: give settings",
		"secret_keys: {}":                      "secret_keys: give env or file",
		"secret_keys:":                         "secret_keys: give env or file",
		"secret_keys: {env: SHORT}":            "at least 32 characters",
		"secret_keys: {file: hush}":            "cannot be read",
	} {
		if _, err := load(text); err == nil || !strings.Contains(err.Error(), want) || strings.Contains(err.Error(), "hush") {
			t.Errorf("%s: got %v, want %q", text, err, want)
		}
	}
	if err := os.WriteFile(filepath.Join(dir, "keys"), []byte("\ufeff"+key+"1 \r\n\r\n"+key+"2\r\n"), 0o600); err != nil {
		t.Fatal(err)
	}
	if c, err := load("secret_keys: {file: keys}"); err != nil || !slices.Equal(c.Namespace("any").SecretKeys(), []string{key + "1", key + "2"}) {
		t.Errorf("the keys in a file are misread, with the error %v", err)
	}
}

func FuzzParseSecretKeys(f *testing.F) {
	f.Add(strings.Repeat("k", 32) + ", " + strings.Repeat("l", 40) + "\n")
	f.Fuzz(func(t *testing.T, text string) {
		if keys, err := ParseSecretKeys(text); err == nil {
			if again, _ := ParseSecretKeys(strings.Join(keys, "\n")); !slices.Equal(again, keys) {
				t.Errorf("%q reads as %q, and then as %q", text, keys, again)
			}
		}
	})
}

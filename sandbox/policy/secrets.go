package policy

import (
	"cmp"
	"crypto/sha256"
	"encoding/hex"
	"errors"
	"fmt"
	"io"
	"maps"
	"os"
	"regexp"
	"slices"
	"strings"
	"unicode/utf8"

	"wsfs/internal/base/errcode"
)

const maxSecret = 32 << 10

// Source says where the daemon finds a value that must not be in the config file itself.
type Source struct {
	Env  string `yaml:"env"`
	File string `yaml:"file"`
}

var variableName = regexp.MustCompile(`^[A-Za-z_][A-Za-z0-9_]*$`)

// read returns the value. It reads the file on every call, so that it can be rotated. Its errors
// quote neither the value nor the setting, where someone may have typed the secret by mistake.
func (s Source) read() (value string, err error) {
	if s.File == "" {
		if value = os.Getenv(s.Env); value == "" {
			return "", errors.New("its variable is not set in the daemon's environment")
		}
	} else if value, err = readStart(s.File); err != nil {
		return "", fmt.Errorf("its file cannot be read: %w", errors.Unwrap(err))
	}
	if value == "" || len(value) > maxSecret || !utf8.ValidString(value) || strings.Contains(value, "\x00") {
		return "", fmt.Errorf("its value must be text of 1 to %d bytes", maxSecret)
	}
	return value, nil
}

// readStart reads the start of a file, without the byte order mark and final newline that editors
// add.
func readStart(path string) (string, error) {
	file, err := os.Open(path)
	if err != nil {
		return "", err
	}
	defer file.Close()
	text, err := io.ReadAll(io.LimitReader(file, 2*maxSecret))
	return strings.TrimRight(strings.TrimPrefix(string(text), "\ufeff"), "\r\n"), err
}

// Secret is a value that sandboxes may ask for by name.
type Secret struct {
	Source `yaml:",inline"`
	As     string `yaml:"as"` // the variable in the guest; the secret's name by default
}

func (s *Secret) check(name string) error {
	if s == nil || (s.Env == "") == (s.File == "") {
		return errors.New("give env or file")
	} else if !variableName.MatchString(cmp.Or(s.As, name)) {
		return errors.New("give `as` the name of a variable, of letters, digits and '_'")
	}
	return nil
}

// SecretValues returns the variables that the named secrets put in a job's environment.
func (n *Namespace) SecretValues(names []string) (map[string]string, error) {
	values := map[string]string{}
	for _, name := range names {
		secret := n.config.Secrets[name]
		// Both cases give the same error, so that a namespace cannot discover another's secrets.
		if secret == nil || !n.open && !slices.Contains(n.Secrets, name) && !slices.Contains(n.Defaults.Secrets, name) {
			return nil, n.deny("secrets", "there is no secret %.100q for this namespace", name)
		}
		value, err := secret.read()
		if err != nil {
			return nil, errcode.Errorf(errcode.Unavailable, "secret %q: %v; tell the operator", name, err)
		}
		values[cmp.Or(secret.As, name)] = value
	}
	return values, nil
}

// Key is an API key, or its hash.
type Key struct {
	Name   string `yaml:"name"` // for the audit log
	Source `yaml:",inline"`
	SHA256 string `yaml:"sha256"`

	// Operator also allows actions on the whole daemon, such as a drain.
	Operator bool `yaml:"operator"`
}

func (k Key) check() error {
	ways := slices.DeleteFunc([]string{k.Env, k.File, k.SHA256}, func(s string) bool { return s == "" })
	if k.Name == "" || len(ways) != 1 {
		return errors.New("give a name, and one of env, file and sha256")
	} else if sum, err := hex.DecodeString(k.SHA256); k.SHA256 != "" && (err != nil || len(sum) != sha256.Size) {
		return errors.New("sha256 is 64 hexadecimal digits")
	}
	return nil
}

// Caller is the identity that a key authenticates.
type Caller struct {
	Name, Namespace string
	Operator        bool
}

// Keyring maps the hashes of keys to callers. Hashing keeps the time of a look-up from revealing
// anything about a key.
type Keyring map[[sha256.Size]byte]Caller

// Find returns the caller with a key.
func (r Keyring) Find(key string) (Caller, bool) {
	caller, ok := r[sha256.Sum256([]byte(key))]
	return caller, ok && key != ""
}

// Keyring reads the keys in the file. Unless key is empty, it adds that as an operator's key for
// the namespace home.
func (c *Config) Keyring(home, key string) (Keyring, error) {
	ring := Keyring{}
	if key != "" {
		if c.Namespace(home) == nil {
			return nil, fmt.Errorf("SNAPD_API_KEY is a key of the namespace %q, which the config file lacks; unset it, or give --namespace", home)
		}
		ring[sha256.Sum256([]byte(key))] = Caller{"SNAPD_API_KEY", home, true}
	}
	for _, name := range slices.Sorted(maps.Keys(c.Namespaces)) {
		for _, k := range c.Namespaces[name].Keys {
			var sum [sha256.Size]byte
			if k.SHA256 != "" {
				_, _ = hex.Decode(sum[:], []byte(k.SHA256)) // check has validated it
			} else if value, err := k.read(); err != nil {
				return nil, fmt.Errorf("key %q of namespace %s: %w", k.Name, name, err)
			} else {
				sum = sha256.Sum256([]byte(strings.TrimSpace(value)))
			}
			if other, taken := ring[sum]; taken && other.Namespace != name {
				return nil, fmt.Errorf("key %q of namespace %s is also key %q of %s; give each its own", k.Name, name, other.Name, other.Namespace)
			}
			ring[sum] = Caller{k.Name, name, k.Operator || ring[sum].Operator}
		}
	}
	return ring, nil
}

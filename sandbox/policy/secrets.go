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
	"unicode"
	"unicode/utf8"
)

const (
	// MaxSecret bounds the bytes of a secret's value.
	MaxSecret = 32 << 10

	maxSecretHosts, maxVariable = 32, 256
	minSecretKey, maxSecretKeys = 32, 16
)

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
	if err := CheckSecretValue(value, nil); err != nil {
		return "", err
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
	text, err := io.ReadAll(io.LimitReader(file, 2*MaxSecret))
	return strings.TrimRight(strings.TrimPrefix(string(text), "\ufeff"), "\r\n"), err
}

// Secret is a value that sandboxes may ask for by name.
type Secret struct {
	Source `yaml:",inline"`
	As     string      `yaml:"as"`    // the variable in the guest; the secret's name by default
	Hosts  SecretHosts `yaml:"hosts"` // with any, the value never enters a guest
}

func (s *Secret) check(name string) error {
	switch {
	case s == nil || (s.Env == "") == (s.File == ""):
		return errors.New("give env or file")
	case !IsVariable(cmp.Or(s.As, name)):
		return errors.New("give `as` the name of a variable, of letters, digits and '_'")
	case s.Hosts != nil && len(s.Hosts) == 0:
		return errors.New("list at least one host, or leave `hosts` out to give jobs the value itself")
	}
	return s.Hosts.check()
}

// Read returns the secret's present value.
func (s *Secret) Read() (string, error) {
	value, err := s.read()
	if err != nil {
		return "", err
	}
	return value, CheckSecretValue(value, s.Hosts)
}

// IsVariable reports whether a secret can be put into a variable of this name.
func IsVariable(name string) bool { return len(name) <= maxVariable && variableName.MatchString(name) }

// CheckSecretValue returns why a secret with these hosts cannot have a value. It does not quote the value.
func CheckSecretValue(value string, hosts SecretHosts) error {
	if value == "" || len(value) > MaxSecret || !utf8.ValidString(value) || strings.Contains(value, "\x00") {
		return fmt.Errorf("its value must be text of 1 to %d bytes", MaxSecret)
	} else if len(hosts) > 0 && strings.ContainsFunc(value, unicode.IsControl) {
		return errors.New("it has hosts, so its value goes into a header, and must be one line without control characters")
	}
	return nil
}

// SecretHosts is the hosts that a secret is bound to. One without a port stands for port 443.
type SecretHosts []Destination

// ParseSecretHosts reads a list of hosts, and drops repeats.
func ParseSecretHosts(list []string) (hosts SecretHosts, _ error) {
	if len(list) > maxSecretHosts {
		return nil, errManyHosts
	}
	for i, text := range list {
		d, err := ParseDestination(text)
		if err != nil {
			return nil, fmt.Errorf("host %d: write it as example.com or *.example.com, adding :PORT or :* for ports other than 443", i+1)
		} else if !slices.Contains(hosts, d) {
			hosts = append(hosts, d)
		}
	}
	return hosts, hosts.check()
}

var errManyHosts = fmt.Errorf("a secret has at most %d hosts", maxSecretHosts)

func (h SecretHosts) check() error {
	if len(h) > maxSecretHosts {
		return errManyHosts
	} else if slices.ContainsFunc(h, func(d Destination) bool { return d.Host == "*" }) {
		return errors.New("the host * would let a job send the value anywhere; name the hosts that need it")
	}
	return nil
}

// Strings is the reverse of ParseSecretHosts.
func (h SecretHosts) Strings() (list []string) {
	for _, d := range h {
		list = append(list, d.String())
	}
	return list
}

func (h SecretHosts) withPorts() (all SecretHosts) {
	for _, d := range h {
		all = append(all, Destination{d.Host, cmp.Or(d.Port, 443)})
	}
	return all
}

// Cover reports whether the value may be sent to a port of a host name or address.
func (h SecretHosts) Cover(host string, port int) bool {
	want := Destination{canonical(host), port}
	return slices.ContainsFunc(h.withPorts(), func(d Destination) bool { return d.covers(want) })
}

// MayBindSecretTo returns an error if no sandbox of the namespace could reach one of the hosts.
func (n *Namespace) MayBindSecretTo(hosts SecretHosts) error {
	_, err := n.EgressOf(hosts.withPorts().Strings())
	return err
}

// Secret returns the operator's secret of that name. It is nil both if there is none and if the
// namespace may not use it, so that a namespace cannot discover another's secrets.
func (n *Namespace) Secret(name string) *Secret {
	if !n.open && !slices.Contains(n.Secrets, name) && !slices.Contains(n.Defaults.Secrets, name) {
		return nil
	}
	return n.config.Secrets[name]
}

// SecretNames returns the names of the operator's secrets that the namespace may use, in order.
func (n *Namespace) SecretNames() []string {
	return slices.DeleteFunc(slices.Sorted(maps.Keys(n.config.Secrets)), func(name string) bool { return n.Secret(name) == nil })
}

// NoSecret returns the error for a name that is neither the operator's nor the namespace's own.
func (n *Namespace) NoSecret(name string) error {
	return n.deny("secrets", "there is no secret %.100q for this namespace; `snapd secret set` makes one, or it must be granted", name)
}

// SecretKeys returns the keys that the file names for encrypting secrets. The first is for new ones.
func (n *Namespace) SecretKeys() []string { return n.config.secretKeys }

// ParseSecretKeys reads keys that are separated by white space or commas. It quotes none of them.
func ParseSecretKeys(text string) ([]string, error) {
	keys := strings.FieldsFunc(text, func(r rune) bool { return r == ',' || r == '\ufeff' || unicode.IsSpace(r) })
	if len(keys) == 0 || len(keys) > maxSecretKeys || slices.ContainsFunc(keys, func(key string) bool { return len(key) < minSecretKey }) {
		return nil, fmt.Errorf("give 1 to %d keys of at least %d characters each, such as `openssl rand -hex 32` prints", maxSecretKeys, minSecretKey)
	}
	return keys, nil
}

func (c *Config) readSecretKeys() error {
	if c.SecretKeys == (Source{}) {
		return nil
	}
	text, err := c.SecretKeys.read()
	if err == nil {
		c.secretKeys, err = ParseSecretKeys(text)
	}
	return err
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
	TokenKey        TokenKey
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
// the namespace home. The namespaces then have their TokenKeys.
func (c *Config) Keyring(home, key string) (Keyring, error) {
	ring := Keyring{}
	if key != "" {
		if c.Namespace(home) == nil {
			return nil, fmt.Errorf("SNAPD_API_KEY is a key of the namespace %q, which the config file lacks; unset it, or give --namespace", home)
		}
		sum := sha256.Sum256([]byte(key))
		ring[sum] = Caller{"SNAPD_API_KEY", home, true, sum}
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
			ring[sum] = Caller{k.Name, name, k.Operator || ring[sum].Operator, sum}
		}
	}
	c.keyring.Store(&ring)
	return ring, nil
}

// Package policy reads the operator's config file, and decides what it allows. It enforces nothing
// itself: code that acts must ask it first.
package policy

import (
	"bytes"
	"crypto/tls"
	"errors"
	"fmt"
	"io"
	"maps"
	"net/netip"
	"os"
	"path/filepath"
	"reflect"
	"regexp"
	"slices"
	"strings"
	"sync/atomic"

	"go.yaml.in/yaml/v3"

	"wsfs/internal/storage/volume"
)

const (
	version     = 1
	maxFileSize = 1 << 20
)

// Config is the contents of the file. The zero Config allows callers everything except connecting
// to private addresses.
type Config struct {
	Version         int                   `yaml:"version"`
	AuditLog        string                `yaml:"audit_log"`
	TLS             TLS                   `yaml:"tls"`
	Ports           Ports                 `yaml:"ports"`
	ImageAliases    map[string]string     `yaml:"image_aliases"`
	Secrets         map[string]*Secret    `yaml:"secrets"`
	SecretKeys      Source                `yaml:"secret_keys"`
	PrivateNetworks []Network             `yaml:"private_networks"`
	Hosts           map[string]netip.Addr `yaml:"hosts"`
	Namespaces      map[string]*Namespace `yaml:"namespaces"`

	// DefaultImage is the image of a namespace that names none.
	DefaultImage string `yaml:"-"`
	// API is where the daemon listens, which no guest may reach.
	API netip.AddrPort `yaml:"-"`

	secretKeys []string // what SecretKeys had when the file was read

	certificate atomic.Pointer[tls.Certificate]
	keyring     atomic.Pointer[Keyring]
}

// TLS names the files with which the API is served.
type TLS struct {
	Cert string `yaml:"cert"`
	Key  string `yaml:"key"`
}

// Ports says where guests' ports are exposed.
type Ports struct {
	Domain Domain     `yaml:"domain"` // if it is set, the rest is only for those that ask for a port of their own
	Listen netip.Addr `yaml:"listen"` // loopback if not valid
	Host   string     `yaml:"host"`   // what callers are told to connect to; Listen if empty
	Range  PortRange  `yaml:"range"`  // any free port if zero
}

// Load reads a config file. Relative paths in it start at its directory.
func Load(path string) (*Config, error) {
	file, err := os.Open(path)
	if err != nil {
		return nil, err
	}
	defer file.Close()
	text, err := io.ReadAll(io.LimitReader(file, maxFileSize+1))
	if err != nil {
		return nil, err
	}
	c, err := parse(text)
	if err != nil {
		return nil, fmt.Errorf("%s: %w", path, err)
	}
	paths := []*string{&c.AuditLog, &c.TLS.Cert, &c.TLS.Key, &c.SecretKeys.File}
	for _, s := range c.Secrets {
		paths = append(paths, &s.File)
	}
	for _, n := range c.Namespaces {
		for i := range n.Keys {
			paths = append(paths, &n.Keys[i].File)
		}
	}
	for _, p := range paths {
		if *p != "" && !filepath.IsAbs(*p) {
			*p = filepath.Join(filepath.Dir(path), *p)
		}
	}
	if err := c.readSecretKeys(); err != nil {
		return nil, fmt.Errorf("%s: secret_keys: %w", path, err)
	}
	return c, nil
}

func parse(text []byte) (*Config, error) {
	if len(text) > maxFileSize {
		return nil, fmt.Errorf("a config file has at most %d bytes", maxFileSize)
	}
	var root yaml.Node
	documents := yaml.NewDecoder(bytes.NewReader(text))
	if err := documents.Decode(&root); errors.Is(err, io.EOF) {
		return nil, errors.New("the file is empty; leave --config out to run without a policy")
	} else if err != nil {
		return nil, tidy(err)
	}
	var more yaml.Node
	if err := documents.Decode(&more); err != nil && !errors.Is(err, io.EOF) {
		return nil, tidy(err)
	} else if err == nil && more.Content[0].Tag != "!!null" {
		return nil, fmt.Errorf("line %d: a second document begins; put all settings in one", more.Line)
	}
	var head struct{ Version int }
	if root.Decode(&head) == nil && head.Version > version {
		return nil, fmt.Errorf("it has version %d, and this snapd reads up to %d; upgrade snapd", head.Version, version)
	}
	c, lines := &Config{}, lines{}
	if err := lines.walk(root.Content[0], reflect.TypeFor[Config](), ""); err != nil {
		return nil, err
	}
	if err := root.Decode(c); err != nil {
		return nil, tidy(err)
	}
	if line := lines["secret_keys"]; line != 0 && (c.SecretKeys.Env == "") == (c.SecretKeys.File == "") {
		return nil, fmt.Errorf("line %d: secret_keys: give env or file", line)
	}
	if setting, err := c.check(); err != nil {
		return nil, fmt.Errorf("line %d: %s: %w", lines.of(setting), setting, err)
	}
	return c, nil
}

// yamlDetail matches the part of a decoder error that quotes the value and names our Go types. It
// is removed, because the value may be a secret that was put in the wrong place.
var yamlDetail = regexp.MustCompile("(?s)cannot unmarshal .*")

func tidy(err error) error {
	text := strings.TrimPrefix(err.Error(), "yaml: ")
	if wrong, ok := errors.AsType[*yaml.TypeError](err); ok {
		text = wrong.Errors[0]
	} else {
		if !strings.HasPrefix(text, "line ") && !strings.Contains(text, "anchor") {
			text = "line 1: " + text // the decoder omits the number of the first line
		}
		text += "; in YAML, indent with plain spaces, and put a value that starts with * in quotes"
	}
	return errors.New(yamlDetail.ReplaceAllString(text, "the value is not of the kind that this setting takes"))
}

// check validates the file, and returns the path of the first invalid setting.
func (c *Config) check() (setting string, err error) {
	if (c.TLS.Cert == "") != (c.TLS.Key == "") {
		return "tls", errors.New("give both cert and key")
	}
	if c.Ports.Listen.IsUnspecified() && c.Ports.Host == "" {
		return "ports.listen", errors.New("with all addresses, ports.host must say which one callers use")
	}
	if name, err := c.checkHosts(); err != nil {
		return "hosts." + name, err
	}
	for _, alias := range slices.Sorted(maps.Keys(c.ImageAliases)) {
		if c.ImageAliases[alias] == "" {
			return "image_aliases." + alias, errors.New("name the image that it stands for")
		}
	}
	for _, name := range slices.Sorted(maps.Keys(c.Secrets)) {
		if err := c.Secrets[name].check(name); err != nil {
			return "secrets." + name, err
		}
	}
	for _, name := range slices.Sorted(maps.Keys(c.Namespaces)) {
		if err := volume.CheckName("namespace", name); err != nil {
			return "namespaces." + name, err
		}
		if c.Namespaces[name] == nil {
			c.Namespaces[name] = &Namespace{}
		}
		n := c.Namespaces[name]
		n.name, n.config = name, c
		if setting, err := n.check(); err != nil {
			return n.setting(setting), err
		}
	}
	return "", nil
}

// Namespace returns the rules of a namespace, or nil if it is not served. If the file lists no
// namespaces, all are served without restrictions.
func (c *Config) Namespace(name string) *Namespace {
	if len(c.Namespaces) == 0 {
		return &Namespace{name: name, config: c, open: true}
	}
	return c.Namespaces[name]
}

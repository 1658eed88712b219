package policy

import (
	"cmp"
	"errors"
	"fmt"
	"path"
	"slices"
	"strings"
	"time"

	"wsfs/internal/base/errcode"
	"wsfs/internal/base/units"
	"wsfs/internal/storage/objstore"
	"wsfs/sandbox/model"
)

// DefaultImage is the image of a sandbox when neither the caller nor the operator names one.
const DefaultImage = "python:3.11-slim"

// builtinAliases are the names that microsandbox's clients use by default.
var builtinAliases = map[string]string{"microsandbox/python": DefaultImage, "microsandbox/node": "node:22-slim"}

// fallbackAliases are those of E2B's clients. Users may have given such plain names to their own images.
var fallbackAliases = map[string]string{"base": "e2bdev/base", "code-interpreter-v1": "e2bdev/code-interpreter"}

// Namespace is what the callers of one namespace may do. Anything that is not in a list or in the
// defaults is denied.
type Namespace struct {
	Keys          []Key         `yaml:"keys"`
	Buckets       []Bucket      `yaml:"buckets"`
	Images        []string      `yaml:"images"`
	LoadImages    bool          `yaml:"load_images"`
	Secrets       []string      `yaml:"secrets"`
	Egress        []Destination `yaml:"egress"`
	PublicPorts   bool          `yaml:"public_ports"`
	ReadOnlyPaths []string      `yaml:"read_only_paths"`
	Defaults      Defaults      `yaml:"defaults"`
	Caps          Caps          `yaml:"caps"`

	name   string
	config *Config
	open   bool // the file lists no namespaces, so nothing is restricted
}

// Bucket is a prefix that may be mounted, copied, and used for archives.
type Bucket struct {
	URL      string `yaml:"url"`
	ReadOnly bool   `yaml:"read_only"`
	// These are for mounts only.
	Endpoint string `yaml:"endpoint"`
	Profile  string `yaml:"profile"`
	// Anonymous grants no keys. A bucket that may be used with keys may be mounted without them too.
	Anonymous bool `yaml:"anonymous"`
}

// Defaults apply to the settings that a caller omits. An empty list does not count as omitted.
type Defaults struct {
	Image   string        `yaml:"image"`
	Egress  []Destination `yaml:"egress"`
	Secrets []string      `yaml:"secrets"`
}

// Caps are upper bounds. Zero means that the file sets no cap.
type Caps struct {
	Memory    Size          `yaml:"memory"`
	CPUs      Count         `yaml:"cpus"`
	Disk      Size          `yaml:"disk"`
	Workspace Size          `yaml:"workspace"`
	Lifetime  time.Duration `yaml:"lifetime"` // of running time
	Sandboxes Count         `yaml:"sandboxes"`
}

// Name returns the namespace's name.
func (n *Namespace) Name() string { return n.name }

// Ports says where its guests' ports are exposed.
func (n *Namespace) Ports() Ports { return n.config.Ports }

func (n *Namespace) setting(name string) string { return "namespaces." + n.name + "." + name }

func (n *Namespace) deny(setting, format string, args ...any) error {
	return errcode.Errorf(errcode.Forbidden, "%s; the operator decides that in %s", fmt.Sprintf(format, args...), n.setting(setting))
}

func invalid(format string, args ...any) error {
	return errcode.Errorf(errcode.Invalid, format, args...)
}

func (n *Namespace) check() (setting string, err error) {
	at := func(list string, i int) string { return fmt.Sprintf("%s[%d]", list, i) }
	for i, key := range n.Keys {
		if err := key.check(); err != nil {
			return at("keys", i), err
		}
	}
	for i, b := range n.Buckets {
		if _, _, err := objstore.ParseS3URL(b.URL); err != nil {
			return at("buckets", i), err
		}
		if strings.Contains(b.URL, "*") {
			return at("buckets", i), errors.New("a URL takes no wildcard: it allows all that lies beneath it")
		}
		if b.Anonymous && b.Profile != "" {
			return at("buckets", i), errors.New("an anonymous bucket takes no profile")
		}
		if b.Endpoint != "" && b.Profile == "" && !b.Anonymous {
			return at("buckets", i), errors.New("an endpoint needs a profile, or anonymous")
		}
	}
	for i, pattern := range n.Images {
		if _, err := path.Match(pattern, ""); err != nil || pattern == "" {
			return at("images", i), errors.New("give an image, with * within a part of its name or ** for all the rest")
		}
	}
	for i, name := range slices.Concat(n.Secrets, n.Defaults.Secrets) {
		setting = at("secrets", i)
		if i >= len(n.Secrets) {
			setting = at("defaults.secrets", i-len(n.Secrets))
		}
		if n.config.Secrets[name] == nil {
			return setting, errors.New("no secret of this name is defined under the top-level `secrets`")
		}
	}
	for i, p := range n.ReadOnlyPaths {
		if n.ReadOnlyPaths[i], err = CleanPath(p); err != nil {
			return at("read_only_paths", i), err
		}
	}
	return "", nil
}

// CleanPath returns a path within a workspace in its stored form: relative, or "." for the root.
func CleanPath(p string) (string, error) {
	const maxPath = 1024
	clean := path.Clean(p)
	if rest, ok := strings.CutPrefix(clean+"/", "/workspace/"); ok {
		clean = path.Clean(rest)
	}
	if p == "" || len(p) > maxPath || path.IsAbs(clean) || strings.HasPrefix(clean+"/", "../") || strings.ContainsAny(p, "*\\\x00") {
		return "", errors.New("give a path within the workspace, such as .git or src/vendor, without wildcards")
	}
	return clean, nil
}

// FillDefaults fills in what a caller has omitted from a spec.
func (n *Namespace) FillDefaults(spec *model.Spec) {
	spec.Image = cmp.Or(spec.Image, n.defaultImage())
	if spec.Secrets == nil {
		spec.Secrets = n.Defaults.Secrets
	}
	if spec.Egress == nil {
		for _, d := range n.Defaults.Egress {
			spec.Egress = append(spec.Egress, d.String())
		}
	}
	spec.TTL = cmp.Or(spec.TTL, n.Caps.Lifetime)
}

func (n *Namespace) defaultImage() string {
	return cmp.Or(n.Defaults.Image, n.config.DefaultImage, DefaultImage)
}

// Image applies the aliases to an image's name, or returns an error if the image is not allowed.
// The operator's aliases override the built-in ones, and also apply to their targets.
func (n *Namespace) Image(name string) (string, error) {
	known := name
	if n.config.ImageAliases[name] == "" {
		known = cmp.Or(builtinAliases[name], fallbackAliases[name], name)
	}
	target := cmp.Or(n.config.ImageAliases[known], known)
	if n.open || name == n.defaultImage() || known == n.defaultImage() || slices.ContainsFunc([]string{name, known, target}, n.listsImage) {
		return target, nil
	}
	if registry, _, ok := strings.Cut(name, "/"); ok && strings.Contains(registry, "@") {
		return "", invalid("an image's name cannot hold credentials; the daemon takes them from Docker's files")
	}
	return "", n.deny("images", "this namespace may not use the image %.300q", name)
}

// PrefersOwnImage reports whether a name is an alias only while the store has no image of that very name.
func (n *Namespace) PrefersOwnImage(name string) bool {
	return fallbackAliases[name] != "" && n.config.ImageAliases[name] == "" && (n.open || name == n.defaultImage() || n.listsImage(name))
}

// listsImage reports whether a pattern in Images matches name. A single * never matches a slash, so
// that python:* does not allow the registry python:5000.
func (n *Namespace) listsImage(name string) bool {
	return !strings.Contains(name, "..") && slices.ContainsFunc(n.Images, func(pattern string) bool {
		if prefix, ok := strings.CutSuffix(pattern, "**"); ok {
			return strings.HasPrefix(name, prefix)
		}
		matches, _ := path.Match(pattern, name)
		return matches
	})
}

// MayLoadImages returns an error if callers may not load their own images.
func (n *Namespace) MayLoadImages() error {
	if n.open || n.LoadImages {
		return nil
	}
	return n.deny("load_images", "this namespace may not load images")
}

// MayPublishPorts returns an error if callers may not expose a port without a token.
func (n *Namespace) MayPublishPorts() error {
	if n.open || n.PublicPorts {
		return nil
	}
	return n.deny("public_ports", "this namespace may not make a port public")
}

// MayUse returns an error if the objects at or beneath want.URL may not be used as want describes.
func (n *Namespace) MayUse(want Bucket) error {
	bucket, key, err := objstore.ParseS3URL(want.URL)
	if err != nil || n.open {
		return err
	}
	readable := false
	for _, b := range n.Buckets {
		allowed, prefix, _ := objstore.ParseS3URL(b.URL) // check has validated it
		login := want.Anonymous || !b.Anonymous && b.Profile == want.Profile
		if allowed == bucket && (prefix == "" || strings.HasPrefix(key+"/", prefix+"/")) && b.Endpoint == want.Endpoint && login {
			readable = true
			if want.ReadOnly || !b.ReadOnly {
				return nil
			}
		}
	}
	if readable {
		return n.deny("buckets", "this namespace may only read %q", want.URL)
	}
	return n.deny("buckets", "this namespace may not use %q with that endpoint and login", want.URL)
}

// Fits returns an error if a sandbox exceeds a cap.
func (n *Namespace) Fits(s model.Sandbox) error {
	switch c := n.Caps; {
	case c.Memory > 0 && int64(s.MemoryMiB)<<20 > int64(c.Memory):
		return n.deny("caps.memory", "a sandbox may have %d MiB of memory, not %d", c.Memory>>20, s.MemoryMiB)
	case c.CPUs > 0 && s.CPUs > int(c.CPUs):
		return n.deny("caps.cpus", "a sandbox may have %d CPUs, not %d", c.CPUs, s.CPUs)
	case c.Disk > 0 && s.DiskBytes > int64(c.Disk):
		return n.deny("caps.disk", "a sandbox may have a disk of %d MiB, not %d", c.Disk>>20, s.DiskBytes>>20)
	case c.Lifetime > 0 && s.TTL > c.Lifetime:
		return n.deny("caps.lifetime", "a sandbox may have a time to live of %s", units.FormatDuration(c.Lifetime))
	case c.Lifetime > 0 && s.Ran >= c.Lifetime && (s.OnTTL != "" || s.TTL == 0 || s.TTLLeft > 0): // or else it is due for removal
		return n.deny("caps.lifetime", "this sandbox has had its %s of running time", units.FormatDuration(c.Lifetime))
	}
	return nil
}

// MayRun returns an error if a sandbox that has run for so long may not have a new time to live.
// A ttl of zero means no limit.
func (n *Namespace) MayRun(ran, ttl time.Duration) error {
	if limit := n.Caps.Lifetime; limit > 0 && (ttl == 0 || ran+ttl > limit) {
		return n.deny("caps.lifetime", "a sandbox may run for %s in all, so this one has %s left",
			units.FormatDuration(limit), units.FormatDuration(max(0, limit-ran).Truncate(time.Second)))
	}
	return nil
}

// MayHaveSandboxes returns an error if the namespace may not have that many sandboxes.
func (n *Namespace) MayHaveSandboxes(sandboxes int) error {
	if limit := int(n.Caps.Sandboxes); limit > 0 && sandboxes > limit {
		return n.deny("caps.sandboxes", "this namespace has its %d sandboxes, in whatever state, so remove one", limit)
	}
	return nil
}

// TLS names the files with which the namespace's exposed ports are served, if any.
func (n *Namespace) TLS() TLS { return n.config.TLS }

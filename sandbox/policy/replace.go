package policy

import (
	"errors"
	"maps"
	"slices"
)

// Files returns those, besides the config file, that are read once with it.
func (c *Config) Files() []string {
	paths := []string{c.TLS.Cert, c.TLS.Key, c.SecretKeys.File}
	for _, name := range slices.Sorted(maps.Keys(c.Namespaces)) {
		for _, key := range c.Namespaces[name].Keys {
			paths = append(paths, key.File)
		}
	}
	return slices.DeleteFunc(paths, func(path string) bool { return path == "" })
}

// Replace readies a config that was just loaded to take the place of old in a daemon that serves
// these namespaces. The settings that only a restart can change get their old values, and it
// returns their names.
func (c *Config) Replace(old *Config, served []string) (needRestart []string, _ error) {
	if len(old.Namespaces) > 0 && len(c.Namespaces) == 0 {
		// The start of a file that was cut short looks like this.
		return nil, errors.New("it lists no namespaces, which would lift every restriction; restart the daemon if that is meant")
	}
	c.DefaultImage, c.API = old.DefaultImage, old.API
	if c.AuditLog != old.AuditLog {
		c.AuditLog, needRestart = old.AuditLog, append(needRestart, "audit_log")
	}
	if (c.TLS.Cert == "") != (old.TLS.Cert == "") {
		c.TLS, needRestart = old.TLS, append(needRestart, "tls")
		c.certificate.Store(old.certificate.Load())
	}
	if c.Ports.Listen != old.Ports.Listen {
		c.Ports.Listen, c.Ports.Host, needRestart = old.Ports.Listen, old.Ports.Host, append(needRestart, "ports.listen")
	}
	for _, name := range slices.Sorted(maps.Keys(c.Namespaces)) {
		n, before := c.Namespaces[name], old.Namespace(name)
		if !slices.Contains(served, name) {
			continue
		}
		if n.Caps.Workspace != before.Caps.Workspace {
			n.Caps.Workspace, needRestart = before.Caps.Workspace, append(needRestart, n.setting("caps.workspace"))
		}
		if !slices.Equal(n.ReadOnlyPaths, before.ReadOnlyPaths) {
			n.ReadOnlyPaths, needRestart = before.ReadOnlyPaths, append(needRestart, n.setting("read_only_paths"))
		}
	}
	_, err := c.Certificate()
	return needRestart, err
}

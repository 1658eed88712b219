package model

import "time"

// Update says which settings of a sandbox are to change. A field that is nil or zero changes nothing.
type Update struct {
	// ID, if set, makes the call fail with CodeNotFound unless the sandbox has this ID.
	ID string

	Labels MapChange
	// Env and Secrets apply to the jobs that start afterwards. Running ones keep their variables.
	Env     MapChange
	Secrets ListChange
	// Egress applies at once: connections that it no longer allows are reset.
	Egress ListChange
	// Headers replaces all rules. Only jobs that began under a rule or a bound secret trust the hosts of rules.
	Headers []HeaderRule

	// TTL is the running time that the sandbox has from now on. Zero means no limit.
	TTL *time.Duration
	// ExtendOnly keeps a time to live that has more left than TTL.
	ExtendOnly bool
	OnTTL      TTLAction
	IdlePause  *time.Duration
	// ExpirePaused counts from the pause, even if that came before the update.
	ExpirePaused *time.Duration
	AutoResume   AutoResume

	// Hardware applies from the next boot. The disk cannot shrink.
	Hardware
}

// MapChange removes some keys, and then sets others.
type MapChange struct {
	Set    map[string]string
	Remove []string
}

// ListChange replaces a list unless Replace is nil, then removes entries, and then adds others.
type ListChange struct{ Replace, Remove, Add []string }

// Hardware is the size of a VM.
type Hardware struct {
	MemoryMiB int
	CPUs      int
	DiskBytes int64
}

// Settings names those that the update gives, as the flags of `snapd create` do.
func (u Update) Settings() (names []string) {
	for _, setting := range []struct {
		name  string
		given bool
	}{
		{"label", u.Labels.given()}, {"env", u.Env.given()}, {"secret", u.Secrets.given()}, {"egress", u.Egress.given()},
		{"headers", u.Headers != nil},
		{"ttl", u.TTL != nil}, {"on-ttl", u.OnTTL != ""}, {"idle-pause", u.IdlePause != nil},
		{"expire-paused", u.ExpirePaused != nil}, {"auto-resume", u.AutoResume != ""},
		{"memory", u.MemoryMiB != 0}, {"cpus", u.CPUs != 0}, {"disk", u.DiskBytes != 0},
	} {
		if setting.given {
			names = append(names, setting.name)
		}
	}
	return names
}

func (c MapChange) given() bool  { return len(c.Set)+len(c.Remove) > 0 }
func (c ListChange) given() bool { return c.Replace != nil || len(c.Remove)+len(c.Add) > 0 }

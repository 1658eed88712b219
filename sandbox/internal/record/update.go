package record

import (
	"cmp"
	"maps"
	"slices"

	"wsfs/internal/base/errcode"
	"wsfs/internal/base/units"
	"wsfs/sandbox/model"
	"wsfs/sandbox/policy"
)

// Updated returns the record with the settings that an update gives it, or why they are not valid.
// r.Ran must be up to date. The policy is not asked.
func (r Record) Updated(u model.Update) (_ Record, err error) {
	r.Labels, r.Env = changeMap(r.Labels, u.Labels), changeMap(r.Env, u.Env)
	r.Secrets = slices.DeleteFunc(slices.Clone(replaced(r.Secrets, u.Secrets)), func(name string) bool { return slices.Contains(u.Secrets.Remove, name) })
	if r.Egress, err = policy.RemoveEgress(replaced(r.Egress, u.Egress), u.Egress.Remove); err != nil {
		return r, err
	}
	r.Secrets, r.Egress = extended(r.Secrets, u.Secrets.Add), extended(r.Egress, u.Egress.Add)
	if err := r.updateLifetime(u); err != nil {
		return r, err
	}
	if u.DiskBytes != 0 && u.DiskBytes < r.DiskBytes {
		return r, errcode.Errorf(errcode.Invalid, "the disk of sandbox %s has %s, and can only grow", r.Name, units.FormatSize(r.DiskBytes))
	}
	r.Wanted = Hardware{cmp.Or(u.MemoryMiB, r.Wanted.MemoryMiB), cmp.Or(u.CPUs, r.Wanted.CPUs), cmp.Or(u.DiskBytes, r.Wanted.DiskBytes)}
	booted := r.AtBoot()
	return r, booted.checkBounds()
}

func (r *Record) updateLifetime(u model.Update) error {
	switch {
	case u.TTL == nil && u.ExtendOnly:
		return errcode.Errorf(errcode.Invalid, "give the time to live that is to be extended to")
	case u.TTL == nil:
	case u.ExtendOnly && *u.TTL > 0 && (r.TTL == 0 || r.TTLLeft(r.Ran) >= *u.TTL):
	default:
		r.TTL, r.TTLFrom = secondsOf(*u.TTL), r.Ran
	}
	if u.IdlePause != nil {
		r.IdlePause = secondsOf(*u.IdlePause)
	}
	if u.ExpirePaused != nil {
		r.ExpirePaused = secondsOf(*u.ExpirePaused)
	}
	if u.OnTTL == model.TTLRemove && r.State != model.Running {
		r.RenewTTL() // or else the time that has paused it would remove it as soon as it runs
	}
	return r.setChoices(u.OnTTL, u.AutoResume)
}

// TakeSettings copies all that an update may change.
func (r *Record) TakeSettings(from Record) {
	r.Labels, r.Env, r.Secrets, r.Egress, r.Wanted = from.Labels, from.Env, from.Secrets, from.Egress, from.Wanted
	r.OwnSecrets, r.Headers = from.OwnSecrets, from.Headers
	r.TTL, r.TTLFrom, r.OnTTL = from.TTL, from.TTLFrom, from.OnTTL
	r.IdlePause, r.ExpirePaused, r.AutoResume = from.IdlePause, from.ExpirePaused, from.AutoResume
}

func changeMap(old map[string]string, change model.MapChange) map[string]string {
	kept := maps.Clone(old)
	maps.DeleteFunc(kept, func(key, _ string) bool { return slices.Contains(change.Remove, key) })
	return maps.Clone(merged(kept, change.Set))
}

func replaced(old []string, change model.ListChange) []string {
	if change.Replace == nil {
		return old
	}
	return change.Replace
}

// extended returns the entries of both lists, each once.
func extended(list, more []string) (all []string) {
	seen := map[string]bool{}
	for _, entry := range slices.Concat(list, more) {
		if !seen[entry] {
			seen[entry], all = true, append(all, entry)
		}
	}
	return all
}

package record

import (
	"crypto/rand"
	"maps"
	"slices"
	"strings"

	"wsfs/internal/base/errcode"
)

// Keys encrypts the values of a record's variables. See secrets.Keys.
type Keys interface {
	Configured() bool
	Seal(plain []byte, purpose ...string) ([]byte, error)
	Open(sealed []byte, purpose ...string) ([]byte, error)
}

// envPurpose is followed by a variable's name, but not by its sandbox's. A daemon without the key
// can therefore copy the value to a fork or a checkpoint.
const envPurpose = "env"

// lockedPrefix begins a value in Record.Env that could not be decrypted. The rest is its stored
// form, which the next write keeps. Such a variable is thus copied, replaced and dropped like any
// other. No caller can pass one in, since the prefix is random and CheckEnv refuses its NUL.
var lockedPrefix = "\x00" + rand.Text()

func isLocked(value string) bool { return strings.HasPrefix(value, lockedPrefix) }

// mayBeEqual compares values. A lost key must not keep a sandbox from its checkpoints.
func mayBeEqual(a, b string) bool { return a == b || isLocked(a) || isLocked(b) }

func (r *Record) readableEnv() map[string]string {
	env := maps.Clone(r.Env)
	maps.DeleteFunc(env, func(_, value string) bool { return isLocked(value) })
	return env
}

func (s *Store) openValue(name string, sealed []byte) ([]byte, error) {
	if s.daemon.Keys == nil {
		return nil, errcode.New(errcode.Unavailable, "this daemon has no keys")
	}
	return s.daemon.Keys.Open(sealed, envPurpose, name)
}

// unsealEnv moves the variables of a record that has just been read from SealedEnv to Env.
func (s *Store) unsealEnv(r *Record) {
	for name, sealed := range r.SealedEnv {
		if r.Env == nil {
			r.Env = map[string]string{}
		}
		if value, err := s.openValue(name, sealed); err == nil {
			r.Env[name] = string(value)
		} else {
			r.Env[name] = lockedPrefix + string(sealed)
		}
	}
	r.SealedEnv = nil
}

// sealEnv returns a record as it is to be stored.
func (s *Store) sealEnv(r Record) (_ Record, err error) {
	env, keys := r.Env, s.daemon.Keys
	r.Env, r.SealedEnv = map[string]string{}, map[string][]byte{}
	for name, value := range env {
		if sealed, locked := strings.CutPrefix(value, lockedPrefix); locked {
			r.SealedEnv[name] = []byte(sealed)
		} else if keys == nil || !keys.Configured() {
			r.Env[name] = value
		} else if r.SealedEnv[name], err = keys.Seal([]byte(value), envPurpose, name); err != nil {
			return Record{}, err
		}
	}
	return r, nil
}

// OpenEnv returns a sandbox's variables for a job, without those that are replaced. Record.Env
// itself may have values that this daemon could not decrypt. If it still cannot, the error names one.
func (s *Store) OpenEnv(r Record, replaced map[string]string) (map[string]string, error) {
	env := map[string]string{}
	for _, name := range slices.Sorted(maps.Keys(r.Env)) {
		if _, ok := replaced[name]; ok {
			continue
		}
		env[name] = r.Env[name]
		if sealed, locked := strings.CutPrefix(env[name], lockedPrefix); locked {
			value, err := s.openValue(name, []byte(sealed))
			if err != nil {
				return nil, errcode.Errorf(errcode.Unavailable,
					"cannot read the variable %.100q of sandbox %s: %v; `snapd update` sets it again or drops it", name, r.Name, err)
			}
			env[name] = string(value)
		}
	}
	return env, nil
}

package cli

import (
	"cmp"
	"errors"
	"fmt"
	"math"
	"os"
	"strconv"
	"strings"
	"time"
	"unicode/utf8"

	"github.com/spf13/cobra"
	"github.com/spf13/pflag"

	"wsfs/internal/base/units"
	"wsfs/internal/storage/objstore"
	"wsfs/internal/storage/volume"
	"wsfs/internal/workspace/vfs"
)

// StoreFlags are the settings for the store and the log. A flag overrides its environment variable.
type StoreFlags struct{ cfg volume.Config }

// Register adds the flags to a set.
func (f *StoreFlags) Register(flags *pflag.FlagSet) {
	flags.StringVar(&f.cfg.Store.URL, "store", "", "s3://BUCKET/PREFIX or a directory ($WSFS_STORE; default $XDG_DATA_HOME/wsfs/store)")
	flags.StringVar(&f.cfg.Namespace, "namespace", "", "namespace within the store ($WSFS_NAMESPACE; default \"default\")")
	flags.StringVar(&f.cfg.StateDir, "state-dir", "", "directory for journals, cache and sockets ($WSFS_STATE_DIR; default $XDG_STATE_HOME/wsfs)")
	flags.StringVar(&f.cfg.Store.Endpoint, "endpoint", "", "URL of the S3 server ($AWS_ENDPOINT_URL)")
	flags.StringVar(&f.cfg.Store.Region, "region", "", "the bucket's region, if the server does not name it ($AWS_REGION)")
	flags.StringVar(&f.cfg.Store.SSE, "sse", "", "have the S3 server encrypt what is written: s3, kms or kms:KEY-ID ($WSFS_SSE)")
	flags.Var((*PositiveSize)(&f.cfg.CacheSize), "cache-size", "local disk for the cache and a journal ($WSFS_CACHE_SIZE; default 10G)")
	registerLogFlags(flags)
}

// Config returns the settings, with defaults filled in. It logs to stderr.
func (f *StoreFlags) Config() (volume.Config, error) {
	cfg := f.cfg
	if err := resolveLogging(); err != nil {
		return cfg, err
	}
	cfg.Log = LogTo(os.Stderr)
	cfg.Store.URL = cmp.Or(cfg.Store.URL, os.Getenv("WSFS_STORE"))
	cfg.Namespace = cmp.Or(cfg.Namespace, os.Getenv("WSFS_NAMESPACE"))
	cfg.StateDir = cmp.Or(cfg.StateDir, os.Getenv("WSFS_STATE_DIR"))
	cfg.Store.SSE = cmp.Or(cfg.Store.SSE, os.Getenv("WSFS_SSE"))
	if err := cmp.Or(objstore.CheckSSE(cfg.Store.SSE), objstore.CheckRegion(cfg.Store.Region)); err != nil {
		return cfg, Usagef("%w", err)
	}
	if text := os.Getenv("WSFS_CACHE_SIZE"); cfg.CacheSize == 0 && text != "" {
		if err := (*PositiveSize)(&cfg.CacheSize).Set(text); err != nil {
			return cfg, Usagef("WSFS_CACHE_SIZE=%q: %w", text, err)
		}
	}
	return cfg.Resolve()
}

// Open opens the store. The caller closes it.
func (f *StoreFlags) Open(cmd *cobra.Command) (*volume.Store, error) {
	cfg, err := f.Config()
	if err != nil {
		return nil, err
	}
	return volume.OpenStore(cmd.Context(), cfg)
}

// Size is a flag for a number of bytes, as units.ParseSize reads it.
type Size int64

// Set implements pflag.Value.
func (s *Size) Set(text string) error {
	n, err := units.ParseSize(text)
	if err == nil {
		*s = Size(n)
	}
	return err
}

func (s *Size) String() string {
	if *s == 0 {
		return ""
	}
	return units.FormatSize(int64(*s))
}

// Type implements pflag.Value.
func (*Size) Type() string { return "SIZE" }

// PositiveSize is a Size that refuses 0, for a setting whose zero value stands
// for its default.
type PositiveSize int64

// Set implements pflag.Value.
func (s *PositiveSize) Set(text string) error {
	if n, err := units.ParseSize(text); err == nil && n == 0 {
		return errZeroSize
	}
	return (*Size)(s).Set(text)
}

var errZeroSize = errors.New("this size cannot be 0; leave it out for the default")

func (s *PositiveSize) String() string { return (*Size)(s).String() }

// Type implements pflag.Value.
func (*PositiveSize) Type() string { return "SIZE" }

// MiB is a flag for a number of MiB above 0, as units.ParseMiB reads it.
type MiB int

// Set implements pflag.Value.
func (m *MiB) Set(text string) error {
	n, err := units.ParseMiB(text)
	if err != nil {
		return err
	} else if n == 0 {
		return errZeroSize
	}
	*m = MiB(n)
	return nil
}

func (m *MiB) String() string { return new(Size(*m) << 20).String() }

// Type implements pflag.Value.
func (*MiB) Type() string { return "SIZE" }

// DurationVar adds a flag for a time, as units.ParseDuration reads it. Use it instead of the flag
// set's own method, which does not understand days.
func DurationVar(flags *pflag.FlagSet, p *time.Duration, name string, value time.Duration, usage string) {
	*p = value
	flags.Var((*duration)(p), name, usage)
}

// Duration is DurationVar with a variable of its own.
func Duration(flags *pflag.FlagSet, name string, value time.Duration, usage string) *time.Duration {
	p := new(time.Duration)
	DurationVar(flags, p, name, value, usage)
	return p
}

type duration time.Duration

func (d *duration) Set(text string) error {
	value, err := units.ParseDuration(text)
	if err == nil {
		*d = duration(value)
	}
	return err
}

func (d *duration) String() string {
	if *d == 0 {
		return "0" // the help does not show "0" as a default
	}
	return units.FormatDuration(time.Duration(*d))
}

func (*duration) Type() string { return "TIME" }

// OwnerFlag is a flag for UID:GID. Value stays nil unless it is given.
type OwnerFlag struct{ Value *vfs.Owner }

// Set implements pflag.Value.
func (f *OwnerFlag) Set(text string) error {
	user, group, _ := strings.Cut(text, ":")
	uid, userErr := strconv.ParseUint(user, 10, 32)
	gid, groupErr := strconv.ParseUint(group, 10, 32)
	if userErr != nil || groupErr != nil || uid == math.MaxUint32 || gid == math.MaxUint32 {
		return errors.New("give two numbers, such as 1000:1000")
	}
	f.Value = &vfs.Owner{UID: uint32(uid), GID: uint32(gid)}
	return nil
}

func (f *OwnerFlag) String() string {
	if f.Value == nil {
		return ""
	}
	return fmt.Sprintf("%d:%d", f.Value.UID, f.Value.GID)
}

// Type implements pflag.Value.
func (*OwnerFlag) Type() string { return "UID:GID" }

// Pairs turns the KEY=VALUE arguments of a flag into a map. It does not quote a
// bad one, which may be a secret.
func Pairs(flag string, args []string) (map[string]string, error) {
	pairs := map[string]string{}
	for _, arg := range args {
		key, value, ok := strings.Cut(arg, "=")
		if !ok || key == "" || !utf8.ValidString(arg) {
			return nil, Usagef("--%s takes K=V, in UTF-8", flag)
		}
		pairs[key] = value
	}
	return pairs, nil
}

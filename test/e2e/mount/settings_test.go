package mount_test

import (
	"errors"
	"os"
	"path/filepath"
	"strings"
	"testing"

	"wsfs/fs"
	"wsfs/internal/storage/objstore"
	"wsfs/internal/testenv"
	"wsfs/internal/testenv/hosts"
)

func wantEmpty(t *testing.T, dir string) {
	t.Helper()
	if made, err := os.ReadDir(dir); len(made) > 0 || err != nil {
		t.Fatalf("%s has %v, %v", dir, made, err)
	}
}

func openAndClose(t *testing.T, cfg fs.Config) error {
	s, err := fs.Open(t.Context(), cfg)
	if err == nil {
		s.Close()
	}
	return err
}

func TestMistypedLocationsAreRefused(t *testing.T) {
	env, here := testenv.S3(t), t.TempDir()
	env.Setenv(t)
	t.Chdir(here)
	for text, cause := range map[string]string{
		"s3:/b/p": "s3://", "S3:b/p": "s3://", "s3//b/p": "s3://", "gs:/b": "scheme", "file:///x": "scheme", "minio:9000/b": "colon",
		"x ": "space", " x": "space", "x\u00a0": "space", "x\r": "carriage return", "x\r/y": "carriage return", "x\ty": "control",
		`"x"`: "quote", "'/x'": "quote", "“x”": "quote", "$HOME/x": "variable", "~nobody/x": "home", "--json": "flag",
		"x # mine": "comment", "s3:/key:hunter2@b": "s3://",
		env.URL("p "): "space", env.URL(`p"`): "quote",
	} {
		for _, cfg := range []fs.Config{{Store: text, StateDir: t.TempDir()}, {Store: t.TempDir(), StateDir: text}} {
			err := openAndClose(t, cfg)
			if cfg.StateDir == text && objstore.IsS3URL(text) {
				cause := "must be a local directory"
				if err == nil || !strings.Contains(err.Error(), cause) {
					t.Errorf("%+v: got %v", cfg, err)
				}
			} else if !errors.Is(err, fs.ErrInvalid) || !strings.Contains(err.Error(), cause) || strings.Contains(err.Error(), "hunter2") {
				t.Errorf("%q, %q: got %v, want the cause %q", cfg.Store, cfg.StateDir, err, cause)
			}
		}
	}
	for _, endpoint := range []string{env.Config.Endpoint + "\r", env.Config.Endpoint + " ", `"` + env.Config.Endpoint + `"`} {
		err := openAndClose(t, fs.Config{Store: env.Config.URL, Endpoint: endpoint, StateDir: t.TempDir()})
		if err == nil || !strings.Contains(err.Error(), "the endpoint has a") {
			t.Errorf("%q: got %v", endpoint, err)
		}
	}
	for _, name := range []string{"AWS_REGION", "AWS_ACCESS_KEY_ID", "AWS_SECRET_ACCESS_KEY"} {
		env.Setenv(t)
		t.Setenv(name, os.Getenv(name)+"\r")
		err := openAndClose(t, fs.Config{Store: env.Config.URL, StateDir: t.TempDir()})
		if err == nil || !strings.Contains(err.Error(), "carriage return") || strings.Contains(err.Error(), env.Config.Keys.SecretKey) {
			t.Errorf("%s: got %v", name, err)
		}
	}
	wantEmpty(t, here)
}

func TestTildeIsTheHomeDirectory(t *testing.T) {
	home, here := t.TempDir(), t.TempDir()
	t.Setenv("HOME", home)
	t.Chdir(here)
	must(t, openAndClose(t, fs.Config{Store: "~/store", StateDir: "~/state"}))
	for _, made := range []string{"store/wsfs.json", "state"} {
		_, err := os.Stat(filepath.Join(home, made))
		must(t, err)
	}
	wantEmpty(t, here)
}

func TestStoreAtAMistypedPathStaysReachable(t *testing.T) {
	t.Parallel()
	for typed, way := range map[string]string{"s3:/b/p": "./s3:/b/p", "~/x": "./~/x", "x ": "x /"} {
		env, here := testenv.Dir(t), t.TempDir()
		h := hosts.New(t, env)
		h.Shell(here, "echo old >f; tar -cf a.tar f; wsfs hydrate old a.tar")
		must(t, os.MkdirAll(filepath.Dir(filepath.Join(here, typed)), 0o700))
		must(t, os.Rename(env.Config.URL, filepath.Join(here, typed)))

		h.Vars = append(h.Vars, "HOME="+t.TempDir(), "WSFS_STORE="+typed, "WAY="+way)
		wantText(t, h.Shell(here, "if wsfs list 2>&1; then exit 1; fi"), `"`+way+`"`)
		wantText(t, h.Shell(here, `wsfs --store "$WAY" cat old f`), "old")
	}
}

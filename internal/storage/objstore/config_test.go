package objstore_test

import (
	"encoding/json"
	"fmt"
	"os"
	"path/filepath"
	"strings"
	"testing"

	"wsfs/internal/storage/objstore"
	"wsfs/internal/testenv"
)

func TestConfigID(t *testing.T) {
	testenv.Dir(t).Setenv(t)
	dir, err := filepath.EvalSymlinks(t.TempDir())
	must(t, err)
	t.Chdir(dir)
	must(t, os.Symlink(".", "link"))
	for cfg, want := range map[objstore.Config]string{
		{URL: "s3://bkt/"}: "s3://bkt",
		{URL: "S3://bkt/a/b/", Endpoint: "LOCALHOST:443"}:       "s3://bkt/a/b@https://localhost",
		{URL: "s3://bkt/a", Endpoint: "http://localhost:9000/"}: "s3://bkt/a@http://localhost:9000",
		{URL: "link/new/"}:     dir + "/new",
		{URL: "s3://bkt/a//b"}: "",
	} {
		if got := cfg.ID(); got != want {
			t.Errorf("%+v: got %q, want %q", cfg, got, want)
		}
	}
}

func TestConfigHidesKeys(t *testing.T) {
	cfg := objstore.Config{Keys: objstore.Keys{SecretKey: "hunter2"}}
	encoded, err := json.Marshal(cfg)
	must(t, err)
	if text := fmt.Sprintf("%v %+v %#v %s", cfg, cfg, cfg, encoded); strings.Contains(text, "hunter2") {
		t.Errorf("the secret is in %s", text)
	}
}

func TestSettingsFromEnvironmentAndProfile(t *testing.T) {
	env := testenv.S3(t)
	env.Setenv(t)
	open := func(profile string) error {
		_, err := objstore.Open(t.Context(), objstore.Config{URL: env.Config.URL, Profile: profile})
		return err
	}
	must(t, open(""))
	t.Setenv("AWS_SESSION_TOKEN", "stale")
	wantErr(t, open(""), objstore.ErrBadKeys)

	file := filepath.Join(t.TempDir(), "config")
	keys := env.Config.Keys
	must(t, os.WriteFile(file, fmt.Appendf(nil, "[profile work]\nendpoint_url = %s\naws_access_key_id = %s\naws_secret_access_key = %s\n",
		env.Config.Endpoint, keys.AccessKey, keys.SecretKey), 0o600))
	t.Setenv("AWS_CONFIG_FILE", file)
	must(t, open("work"))
	wantErr(t, open("absent"), objstore.ErrNoKeys)
	t.Setenv("AWS_ACCESS_KEY_ID", "")
	t.Setenv("AWS_SECRET_ACCESS_KEY", "")
	t.Setenv("AWS_PROFILE", "work")
	must(t, open(""))

	want := env.Config.ID()
	t.Setenv("AWS_ENDPOINT_URL", "")
	t.Setenv("AWS_ENDPOINT_URL_S3", "")
	if got := (objstore.Config{URL: env.Config.URL}).ID(); got != want {
		t.Errorf("with the profile's endpoint the store is %q, want %q", got, want)
	}
}

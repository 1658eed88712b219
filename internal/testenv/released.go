package testenv

import (
	"errors"
	"fmt"
	"os"
	"path/filepath"
	"sync"
	"testing"
)

// releasedCommit is the last release. Today's programs must open all that it stored.
const releasedCommit = "6db285fb345c414c452565140b80610b4e17e9f5"

// ReleasedSnapd returns the path of the last release's snapd, which has that
// release's guest agent beside it. Both are built from git history, once per
// process. Without that history the test is skipped, or in CI failed.
func ReleasedSnapd(t testing.TB) string {
	t.Helper()
	root, err := Root()
	if err != nil {
		t.Fatal(err)
	}
	if err := runIn(root, "git", "cat-file", "-e", releasedCommit+"^{commit}"); err != nil {
		Require(t, fmt.Errorf("this test builds the released commit, which is not in this checkout; in a shallow clone, run `git fetch --unshallow`: %w", err))
	}
	path, err := buildReleased()
	if err != nil {
		t.Fatal(err)
	}
	return path
}

// ReleasedWsfs is ReleasedSnapd for wsfs.
func ReleasedWsfs(t testing.TB) string {
	t.Helper()
	return filepath.Join(filepath.Dir(ReleasedSnapd(t)), "wsfs")
}

var buildReleased = sync.OnceValues(func() (string, error) {
	source, err := unpackReleased()
	if err != nil {
		return "", err
	}
	dir, err := binDir()
	if err != nil {
		return "", err
	}
	dir = filepath.Join(dir, "released")
	if err := os.Mkdir(dir, 0o755); err != nil {
		return "", err
	}
	return filepath.Join(dir, "snapd"), errors.Join(goBuild(source, "./cmd/snapd", dir), goBuild(source, "./cmd/snapd-guest", dir), goBuild(source, "./cmd/wsfs", dir))
})

// cacheDir is read early, like startEnv.
var cacheDir, errNoCacheDir = os.UserCacheDir()

// unpackReleased returns the directory of the release's sources. It is the same
// in every run, because Go's build cache identifies a package by its directory.
func unpackReleased() (string, error) {
	if errNoCacheDir != nil {
		return "", errNoCacheDir
	}
	dir := filepath.Join(cacheDir, "wsfs", "released", releasedCommit)
	if _, err := os.Stat(dir); err == nil {
		return dir, nil
	}
	root, err := Root()
	if err != nil {
		return "", err
	}
	if err := os.MkdirAll(filepath.Dir(dir), 0o755); err != nil {
		return "", err
	}
	work, err := os.MkdirTemp(filepath.Dir(dir), "unpacking-")
	if err != nil {
		return "", err
	}
	defer func() { _ = os.RemoveAll(work) }()
	if err := runIn(root, "git", "archive", "--prefix=source/", "--output", filepath.Join(work, "source.tar"), releasedCommit); err != nil {
		return "", err
	}
	if err := runIn(work, "tar", "-xf", "source.tar"); err != nil {
		return "", err
	}
	// Another run may have been faster.
	if err := os.Rename(filepath.Join(work, "source"), dir); err != nil && !os.IsExist(err) {
		return "", fmt.Errorf("keep the release's sources: %w", err)
	}
	return dir, nil
}

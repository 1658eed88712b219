package e2b

import (
	"crypto/sha256"
	"fmt"
	"io"
	"net/http"
	"net/url"
	"regexp"
	"strconv"
	"time"

	"wsfs/internal/base/errcode"
	"wsfs/internal/storage/stash"
	"wsfs/tarutil"
)

// The SDKs upload an archive for each COPY, under a hash of its files that nobody else can check.

const (
	forUpload = "e2b upload"
	// uploadURLLife is how long the URL for an upload is good.
	uploadURLLife = time.Hour
)

var isFilesHash = regexp.MustCompile(`^[0-9A-Za-z]{1,128}$`).MatchString

// archiveName returns the name of an archive in the stash.
func archiveName(template, hash string) (string, error) {
	if !isFilesHash(hash) {
		return "", errcode.Errorf(errcode.Invalid, "filesHash has 1 to 128 letters and digits")
	}
	return fmt.Sprintf("%x", sha256.Sum256([]byte(template+"/"+hash))), nil
}

func uploadSubject(r *http.Request, expires string) string {
	return r.PathValue("template") + "/" + r.PathValue("hash") + "/" + expires
}

func uploadToken(r *http.Request) (subject, purpose, token string) {
	query := r.URL.Query()
	return uploadSubject(r, query.Get("expires")), forUpload, query.Get("token")
}

// archive returns the stash's name for the archive that the request's path names.
func (c *call) archive() (string, error) {
	name := c.r.PathValue("template")
	if t, err := c.templates.read(c.ctx, name); err != nil {
		return "", err
	} else if !t.exists() {
		return "", errNoTemplate(name)
	}
	c.entry.Target = name
	return archiveName(name, c.r.PathValue("hash"))
}

func offerBuildFiles(c *call) error {
	name, err := c.archive()
	if err != nil {
		return err
	}
	present, err := stash.Has(c.ctx, c.store, name)
	if err != nil {
		return err
	}
	expires := strconv.FormatInt(time.Now().Add(uploadURLLife).Unix(), 10)
	token, err := c.token(uploadSubject(c.r, expires), forUpload)
	if err != nil {
		return err
	}
	to := url.URL{Scheme: "http", Host: c.r.Host, Path: c.r.URL.Path, RawQuery: url.Values{"expires": {expires}, "token": {token}}.Encode()}
	if c.r.TLS != nil || c.r.Header.Get("X-Forwarded-Proto") == "https" {
		to.Scheme = "https"
	}
	return c.send(http.StatusCreated, map[string]any{"present": present, "url": to.String()})
}

func uploadBuildFiles(c *call) error {
	if expires, _ := strconv.ParseInt(c.r.URL.Query().Get("expires"), 10, 64); expires < time.Now().Unix() {
		return errcode.Errorf(errcode.Unauthorized, "the URL for this upload has expired")
	}
	name, err := c.archive()
	if err != nil {
		return err
	} else if err := c.uploads.Acquire(c.ctx, 1); err != nil {
		return err
	}
	defer c.uploads.Release(1)
	err = stash.Put(c.ctx, c.store, name, sentBody{c.upload}, func(archive io.Reader) error {
		_, err := tarutil.Validate(c.ctx, archive, tarutil.ReadOptions{Limits: tarutil.Limits{Bytes: stash.MaxBytes}})
		return err
	})
	if err != nil {
		return err
	}
	return c.send(http.StatusOK, struct{}{})
}

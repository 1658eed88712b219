package e2b

import (
	"cmp"
	"maps"
	"net/http"
	"regexp"
	"slices"
	"strings"
	"time"

	"wsfs/internal/base/errcode"
	"wsfs/sandbox/model"
)

// E2B's secrets are the namespace's own. A sandbox uses one by its placeholder, in the header of a network rule.
const secretIDPrefix, placeholderStart = "sec_", "${e2b.secrets."

var secretRoutes = []route{
	{pattern: "POST /secrets", action: "create-secret", serve: createSecret},
	{pattern: "GET /secrets", action: "list-secrets", serve: listSecrets},
	{pattern: "GET /secrets/{secret}", action: "get-secret", serve: getSecret},
	{pattern: "POST /secrets/{secret}", action: "update-secret", serve: updateSecret},
	{pattern: "DELETE /secrets/{secret}", action: "remove-secret", serve: removeSecret},
}

type secretInfo struct {
	SecretID    string            `json:"secretID"`
	Name        string            `json:"name"`
	Version     int64             `json:"currentVersion"`
	Metadata    map[string]string `json:"metadata"`
	CreatedAt   time.Time         `json:"createdAt"`
	UpdatedAt   time.Time         `json:"updatedAt"`
	Randomized  bool              `json:"randomizedPlaceholder"`
	Placeholder string            `json:"placeholder,omitempty"`
}

func secretOf(s model.Secret) secretInfo {
	info := secretInfo{
		SecretID: secretIDPrefix + s.ID, Name: s.Name, Version: s.Version, Metadata: map[string]string{},
		CreatedAt: s.Created, UpdatedAt: s.Updated, Placeholder: placeholderStart + s.Name + "}",
	}
	maps.Copy(info.Metadata, s.Labels)
	return info
}

type secretContent struct {
	Value    string            `json:"value"`
	Metadata map[string]string `json:"metadata"`
}

// notInVariable matches what a secret's name may have, and that of its variable may not.
var notInVariable = regexp.MustCompile(`^[0-9]|[.-]`)

func createSecret(c *call) error {
	var in struct {
		Name string `json:"name"`
		secretContent
		Randomized bool `json:"randomizedPlaceholder"`
	}
	if err := c.decode(&in); err != nil {
		return err
	}
	name := strings.ToLower(in.Name)
	if in.Randomized {
		return errcode.Errorf(errcode.Invalid, "snapd does not support randomizedPlaceholder")
	} else if strings.HasPrefix(name, secretIDPrefix) {
		return errcode.Errorf(errcode.Invalid, "only a secret's ID starts with %s", secretIDPrefix)
	}
	variable := notInVariable.ReplaceAllString(strings.ToUpper(name), "_")
	return c.setSecret(http.StatusCreated, model.SecretSpec{Name: name, Variable: variable, Value: in.Value, Labels: in.Metadata, IfAbsent: true})
}

func updateSecret(c *call) error {
	var in secretContent
	if err := c.decode(&in); err != nil {
		return err
	}
	secret, err := c.findSecret()
	if err != nil {
		return err
	}
	return c.setSecret(http.StatusOK, model.SecretSpec{Name: secret.Name, Value: in.Value, Labels: in.Metadata, IfExists: true})
}

func (c *call) setSecret(status int, spec model.SecretSpec) error {
	secret, err := c.manager.Secrets().Set(c.ctx, spec)
	if err != nil {
		return err
	}
	c.entry.Target = secret.Name
	return c.send(status, secretOf(secret))
}

// findSecret returns the one whose ID or name is in the path.
func (c *call) findSecret() (secret model.Secret, err error) {
	given, missing := c.r.PathValue("secret"), errcode.New(errcode.NotFound, "no secret has this ID or name")
	if id, ok := strings.CutPrefix(given, secretIDPrefix); ok {
		all, err := c.ownSecrets()
		i := slices.IndexFunc(all, func(s model.Secret) bool { return s.ID == id })
		if i < 0 {
			return secret, cmp.Or[error](err, missing)
		}
		secret = all[i]
	} else if secret, err = c.secretCalled(given); err != nil {
		return secret, err
	} else if secret.Operator {
		return secret, missing
	}
	c.entry.Target = secret.Name
	return secret, nil
}

// secretCalled ignores case as E2B does, unless a secret that was made in another way has just this name.
func (c *call) secretCalled(name string) (model.Secret, error) {
	secret, err := c.manager.Secrets().Get(c.ctx, name)
	if lower := strings.ToLower(name); errcode.Of(err) == errcode.NotFound && lower != name {
		return c.manager.Secrets().Get(c.ctx, lower)
	}
	return secret, err
}

func (c *call) ownSecrets() ([]model.Secret, error) {
	all, err := c.manager.Secrets().List(c.ctx)
	return slices.DeleteFunc(all, func(s model.Secret) bool { return s.Operator }), err
}

func getSecret(c *call) error {
	query, err := c.queryWith("includePlaceholder")
	if err != nil {
		return err
	}
	secret, err := c.findSecret()
	if err != nil {
		return err
	}
	info := secretOf(secret)
	if query.Get("includePlaceholder") == "false" {
		info.Placeholder = ""
	}
	return c.send(http.StatusOK, info)
}

func listSecrets(c *call) error {
	if _, err := c.queryWith("limit", "nextToken"); err != nil {
		return err
	}
	all, err := c.ownSecrets()
	if err != nil {
		return err
	}
	var found []secretInfo
	for _, secret := range all {
		found = append(found, secretOf(secret))
	}
	return sendPage(c, found, func(info secretInfo) string { return info.Name }, false)
}

func removeSecret(c *call) error {
	secret, err := c.findSecret()
	if err != nil {
		return err
	} else if _, err := c.manager.Secrets().Remove(c.ctx, secret.Name); err != nil {
		return err
	}
	return c.sendNoContent()
}

package e2b

import (
	"cmp"
	"context"
	"crypto/rand"
	"encoding/json"
	"net"
	"net/http"
	"strconv"
	"time"

	"wsfs/internal/base/errcode"
	"wsfs/sandbox/model"
	"wsfs/sandbox/policy"
)

const (
	// clientID is a field that the SDKs demand, and do not use.
	clientID = "snapd"

	// noDomain stands in for ports.domain. Given none, the SDKs would send their tokens to E2B's.
	noDomain = "no-ports-domain.invalid"

	repeatHeader = "Idempotency-Key"
)

var sandboxRoutes = []route{
	{pattern: "POST /sandboxes", action: "create-sandbox", serve: createSandbox},
	{pattern: "POST /v2/sandboxes", action: "create-sandbox", serve: createSandbox},
	{pattern: "GET /sandboxes/{id}", action: "get-sandbox", scope: preferHolder, serve: getSandbox},
	{pattern: "DELETE /sandboxes/{id}", action: "kill-sandbox", scope: atHolder, serve: killSandbox},
}

type newSandbox struct {
	TemplateID string            `json:"templateID"`
	Metadata   map[string]string `json:"metadata"`
	EnvVars    map[string]string `json:"envVars"`
	CPUCount   int               `json:"cpuCount"`
	MemoryMB   int               `json:"memoryMB"`
	newLifetime

	VolumeMounts []volumeMount `json:"volumeMounts"`

	AllowInternet *bool      `json:"allow_internet_access"`
	Network       newNetwork `json:"network"`
	// Secure asks for an access token, which every sandbox has.
	Secure bool `json:"secure"`
	// MCP is for a gateway in the template, which the SDK starts by itself.
	MCP map[string]any `json:"mcp"`
}

func createSandbox(c *call) error {
	var in newSandbox
	if err := c.decode(&in); err != nil {
		return err
	} else if in.TemplateID == "" {
		return errcode.Errorf(errcode.Invalid, "templateID is missing")
	}
	c.entry.Labels = in.Metadata
	repeatable := c.r.Header.Get(repeatHeader) != ""
	if !repeatable { // if the new sandbox moves at once, its holder gets this request too
		c.r.Header.Set(repeatHeader, rand.Text())
	}
	spec, err := c.specOf(in)
	if err != nil {
		return err
	}
	public, err := c.wantsPublicPorts(in.Network)
	if err != nil {
		return err
	}
	if c.box, err = c.manager.Create(c.ctx, spec); err != nil {
		return err
	}
	c.entry.Sandbox, c.entry.Target = c.box.Name, in.TemplateID // only now, since a name that is refused may hold a password
	// A repeated request finds its sandbox wherever that is, and perhaps still starting.
	_, err = c.atHolder(func() error {
		if err := c.exposePorts(c.box, public); err != nil {
			return err
		}
		return c.sendConnection(http.StatusCreated)
	})
	if err != nil && !repeatable { // with a key, its caller can still learn of it
		c.discard(c.box)
	}
	return err
}

func (c *call) specOf(in newSandbox) (spec model.Spec, err error) {
	spec = model.Spec{
		NameByID: true, Labels: in.Metadata, Env: in.EnvVars, InheritEnv: true, CPUs: in.CPUCount, MemoryMiB: in.MemoryMB, KeepStats: true,
	}
	if spec.Lifetime, err = c.lifetimeOf(in.newLifetime); err != nil {
		return spec, err
	}
	if spec.Egress, spec.Headers, err = c.egressOf(in.Network.egressRules, in.AllowInternet); err != nil {
		return spec, err
	}
	if spec.RepeatKey, err = c.repeatKey(in); err != nil {
		return spec, err
	}
	if err = c.templates.use(c.ctx, &spec, in.TemplateID); err == nil {
		err = c.useVolumes(&spec, in.VolumeMounts)
	}
	return spec, err
}

// repeatKey returns a model.Spec.RepeatKey, if the call has an Idempotency-Key. It also depends on the
// API key and on what is asked, so that nobody guesses the ID, or gets a sandbox with other rules.
func (c *call) repeatKey(asked ...any) (string, error) {
	key := c.r.Header.Get(repeatHeader)
	if key == "" {
		return "", nil
	}
	text, err := json.Marshal(asked)
	if err != nil {
		return "", err
	} else if c.key.TokenKey == (policy.TokenKey{}) { // each daemon would make another token
		return key + " " + string(text), nil
	}
	return c.manager.LastingToken(c.key.TokenKey, key, "e2b repeat "+string(text))
}

// discard removes a new sandbox that its caller will not learn of.
func (c *call) discard(box model.Sandbox) {
	_, _ = c.manager.Delete(context.WithoutCancel(c.ctx), box.Name, model.DeleteOptions{ID: box.ID}) // or else its time-out ends it
}

// identity is what every description of a sandbox has.
type identity struct {
	SandboxID   string `json:"sandboxID"`
	TemplateID  string `json:"templateID"`
	Alias       string `json:"alias"`
	ClientID    string `json:"clientID"`
	EnvdVersion string `json:"envdVersion"`
}

func identityOf(box model.Sandbox) identity {
	return identity{SandboxID: box.ID, TemplateID: templateOf(box), Alias: templateOf(box), ClientID: clientID, EnvdVersion: envdVersion}
}

// connection is what an SDK needs to reach a sandbox.
type connection struct {
	identity
	Domain       string `json:"domain"`
	AccessToken  string `json:"envdAccessToken"`
	TrafficToken string `json:"trafficAccessToken"`
}

func (c *call) connectionTo(box model.Sandbox) (to connection, err error) {
	to = connection{identity: identityOf(box), Domain: c.domain()}
	if to.AccessToken, err = c.token(box.ID, forAccess); err == nil {
		to.TrafficToken, err = c.token(box.ID, forTraffic)
	}
	return to, err
}

func (c *call) sendConnection(status int) error {
	connection, err := c.connectionTo(c.box)
	if err != nil {
		return err
	}
	return c.send(status, connection)
}

// domain is what the SDKs put after PORT-ID.
func (c *call) domain() string {
	d := c.manager.Policy().AllPortsDomain()
	if d.Name == "" || d.Port == d.DefaultPort() {
		return cmp.Or(d.Name, noDomain)
	}
	return net.JoinHostPort(d.Name, strconv.Itoa(d.Port))
}

type sandboxInfo struct {
	identity
	State      string            `json:"state"`
	StartedAt  time.Time         `json:"startedAt"`
	EndAt      time.Time         `json:"endAt"`
	CPUCount   int               `json:"cpuCount"`
	MemoryMB   int               `json:"memoryMB"`
	DiskSizeMB int64             `json:"diskSizeMB"`
	Metadata   map[string]string `json:"metadata,omitempty"`
	Lifecycle  lifecycle         `json:"lifecycle"`

	VolumeMounts []volumeMount `json:"volumeMounts"`

	PausedRetention *int64     `json:"pausedRetentionSeconds"`
	ExpiresAt       *time.Time `json:"expiresAt"`
}

type lifecycle struct {
	AutoResume bool   `json:"autoResume"`
	OnTimeout  string `json:"onTimeout"`
}

// never is the end of a sandbox that has no time to live.
var never = time.Date(9999, time.January, 1, 0, 0, 0, 0, time.UTC)

// infoOf describes a sandbox. E2B has only two states, so one that is stopped or lost counts as paused.
func infoOf(box model.Sandbox) sandboxInfo {
	info := sandboxInfo{
		identity: identityOf(box), State: "paused", StartedAt: box.Created, EndAt: box.Changed,
		CPUCount: box.CPUs, MemoryMB: box.MemoryMiB, DiskSizeMB: box.DiskBytes >> 20, Metadata: box.Labels,
		Lifecycle: lifecycle{AutoResume: box.AutoResume != model.ResumeNever, OnTimeout: "kill"},
	}
	info.VolumeMounts = volumeMountsOf(box)
	if box.OnTTL == model.TTLPause || box.OnTTL == model.TTLStop {
		info.Lifecycle.OnTimeout = "pause"
	}
	if runs(box) {
		info.State, info.EndAt = "running", never
		if box.TTL > 0 {
			info.EndAt = time.Now().UTC().Add(box.TTLLeft).Round(time.Second) // so that it is the same each time
		}
	}
	if box.ExpirePaused > 0 {
		info.PausedRetention = new(int64(box.ExpirePaused / time.Second))
	}
	if !runs(box) && !box.Expires.IsZero() {
		info.ExpiresAt = &box.Expires
	}
	return info
}

// runs reports whether E2B would call a sandbox running.
func runs(box model.Sandbox) bool {
	return box.State == model.Running || box.State == model.Starting || box.State == model.Resuming || box.Moving
}

var pauseModes = map[model.State]string{model.Paused: "full", model.Stopped: "filesystem", model.Lost: "filesystem"}

func getSandbox(c *call) error {
	if c.box.State == model.Removing {
		return errcode.Errorf(errcode.NotFound, "sandbox %s is being removed", c.box.Name)
	}
	// Older releases of the SDKs take the token from here.
	token, err := c.token(c.box.ID, forAccess)
	if err != nil {
		return err
	}
	return c.send(http.StatusOK, struct {
		sandboxInfo
		Domain      string      `json:"domain"`
		AccessToken string      `json:"envdAccessToken"`
		Network     networkInfo `json:"network"`
		PauseMode   string      `json:"pauseMode,omitempty"`
	}{infoOf(c.box), c.domain(), token, networkOf(c.box), pauseModes[c.box.State]})
}

func killSandbox(c *call) error {
	if _, err := c.manager.Delete(c.ctx, c.box.Name, model.DeleteOptions{ID: c.box.ID}); err != nil {
		return err
	}
	return c.sendNoContent()
}
